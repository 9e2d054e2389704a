"""Loads Medusa heads as a drafter."""

from foredraft.engine.draft_site import DraftSite
from foredraft.llama.medusa_heads import MedusaHeads
from foredraft.speculation.drafters.medusa import MedusaDrafter
from foredraft.speculation.session import Drafter


def load_medusa(site: DraftSite) -> Drafter:
    if site.devices and site.spec.recipe.speculative_config.draft_device:
        site.degraded.append("draft-medusa runs on the CPU, whatever draft_device says.")
    return MedusaDrafter(MedusaHeads(site.path, site.target.model.vocabulary))
