"""Loads Medusa heads as a drafter."""

from foredraft.llama.heads.medusa import MedusaHeads, read_heads
from foredraft.llama.model import LlamaModel
from foredraft.loading.context import LoadContext, WeightsLoader
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.medusa import MedusaDrafter


class MedusaLoader(WeightsLoader):
    runs_in_llama = False

    def check(self, model: LlamaModel | None, target: LlamaModel, *, static: bool) -> None:
        read_heads(self.path, target.vocabulary)

    def notes(self, context_size: int) -> list[str]:
        device = self.spec.recipe.speculative_config.draft_device or "cpu"
        if device.strip().lower() in ("cpu", "none", "auto"):
            return []
        return [f"{self.name} runs on the CPU, whatever draft_device says."]

    def load(self, context: LoadContext) -> Drafter:
        return MedusaDrafter(MedusaHeads(self.path, context.target.model.vocabulary))
