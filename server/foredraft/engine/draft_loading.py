"""Loads the drafters that have weights of their own."""

from dataclasses import replace

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.engine.placement import Placement, Wishes, place
from foredraft.engine.pricing import measure_curve
from foredraft.llama.devices import Device, choose_devices, list_devices
from foredraft.llama.runner import LlamaRunner
from foredraft.speculation.drafters.draft_simple import DraftModelDrafter
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.session import Drafter
from foredraft.speculation.vocabulary_check import check_same_vocabulary

# Set aside for the draft's context while the target's is fitted, as a share of the draft's file.
_CONTEXT_ALLOWANCE = 1.0


class DraftSide:
    def __init__(self, spec: ModelSpec, present: list[Device]) -> None:
        self._spec = spec
        self._config = config = spec.recipe.speculative_config
        wanted = config.draft_device or spec.recipe.recipe_options.device
        self._devices = choose_devices(wanted, present, "speculative_config.draft_device")
        # A sentence for each thing that runs worse than the recipe asked.
        self.degraded: list[str] = []
        self.needs_mtp_layers = False
        if "draft-simple" in config.spec_types and spec.draft_path is None:
            raise ModelLoadError("spec_type draft-simple needs a draft_model.")

    def leave_room(self, wishes: Wishes) -> Wishes:
        """The target's wishes, less the memory that the draft will need."""
        if self._spec.draft_path is None:
            return wishes
        size = int(self._spec.draft_path.stat().st_size * (1 + _CONTEXT_ALLOWANCE))
        if not self._devices or self._config.draft_gpu_layers == 0:
            return replace(wishes, reserved_host_bytes=size)
        shared = any(device in wishes.devices for device in self._devices)
        return replace(wishes, reserved_gpu_bytes=size if shared else 0)

    def load(self, target: LlamaRunner, memory: KvMemory, placed: Placement) -> list[Drafter]:
        path, options = self._spec.draft_path, self._spec.recipe.recipe_options
        if path is None:
            return []
        options = options.model_copy(
            update={"ctx_size": None, "flash_attn": target.settings.flash_attn}
        )
        names = ",".join(device.name for device in self._devices) or "none"
        # Read again, now that the target has taken its memory.
        devices = choose_devices(names, list_devices(), "speculative_config.draft_device")
        wishes = Wishes(
            options, devices, self._config.draft_gpu_layers, 0, most_context=placed.fit.context_size
        )
        placement = place(path, wishes)
        model = placement.load()
        check_same_vocabulary(target.model.vocabulary, model.vocabulary, path.name)
        settings = replace(
            placement.settings,
            slots=options.parallel,
            spare_branches=0,
            threads=target.settings.threads,
            batch_threads=target.settings.batch_threads,
        )
        runner = LlamaRunner(model, settings)
        if placement.fit.context_size < placed.fit.context_size:
            self.degraded.append(
                f"The draft model holds only {placement.fit.context_size} tokens of context; "
                "longer requests go on without it."
            )
        curve = measure_curve(runner, model, placement)
        return [DraftModelDrafter(runner, curve, model.vocabulary.size)]
