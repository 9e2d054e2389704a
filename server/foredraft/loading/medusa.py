"""Loads Medusa heads as a drafter."""

from foredraft.llama.medusa_heads import MedusaHeads
from foredraft.loading.context import LoadContext
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.medusa import MedusaDrafter


def load_medusa(context: LoadContext) -> Drafter:
    if context.devices and context.spec.recipe.speculative_config.draft_device:
        context.degraded.append("draft-medusa runs on the CPU, whatever draft_device says.")
    return MedusaDrafter(MedusaHeads(context.path, context.target.model.vocabulary))
