"""Finds out which drafters with weights a recipe has at hand, and loads them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.engine.draft_model_loading import load_draft_model
from foredraft.engine.draft_site import DraftSite
from foredraft.engine.head_fit import ASSISTANT
from foredraft.engine.head_loading import load_head
from foredraft.engine.medusa_loading import load_medusa
from foredraft.engine.placement import Placement, Wishes
from foredraft.llama.contents import read_contents
from foredraft.llama.devices import Device, choose_devices, list_devices
from foredraft.llama.runner import LlamaRunner
from foredraft.llama.taps import MTP_ARCHITECTURES
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.session import Drafter

_LOADERS: dict[str, Callable[[DraftSite], Drafter]] = {
    "draft-simple": load_draft_model,
    "draft-mtp": partial(load_head, "draft-mtp"),
    "draft-eagle3": partial(load_head, "draft-eagle3"),
    "draft-dflash": partial(load_head, "draft-dflash"),
    "draft-dspark": partial(load_head, "draft-dspark"),
    "draft-medusa": load_medusa,
}
# The kind of drafter that a GGUF is, where its architecture alone says so.
_KINDS: dict[str, str] = {
    "eagle3": "draft-eagle3",
    "dflash": "draft-dflash",
    "medusa": "draft-medusa",
    ASSISTANT: "draft-mtp",
}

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
        self._files = _files_by_kind(spec)
        self.needs_mtp_layers = self._files.get("draft-mtp") == spec.main_path

    def leave_room(self, wishes: Wishes) -> Wishes:
        """The target's wishes, less the memory that the draft will need."""
        if self.needs_mtp_layers:
            size = int(read_contents(self._spec.main_path).mtp_bytes * (1 + _CONTEXT_ALLOWANCE))
            wishes = _less(wishes, size, on_gpu=bool(wishes.devices) and wishes.gpu_layers != 0)
        if self._spec.draft_path is None:
            return wishes
        size = int(self._spec.draft_path.stat().st_size * (1 + _CONTEXT_ALLOWANCE))
        if not self._devices or self._config.draft_gpu_layers == 0:
            return _less(wishes, size, on_gpu=False)
        shared = any(device in wishes.devices for device in self._devices)
        return _less(wishes, size if shared else 0, on_gpu=True)

    def load(self, target: LlamaRunner, memory: KvMemory, placed: Placement) -> list[Drafter]:
        names = ",".join(device.name for device in self._devices) or "none"
        drafters = []
        for kind, path in self._files.items():
            # Read again, now that the target has taken its memory.
            devices = choose_devices(names, list_devices(), "speculative_config.draft_device")
            site = DraftSite(self._spec, path, devices, target, memory, placed, self.degraded)
            try:
                drafters.append(_LOADERS[kind](site))
            except ModelLoadError as error:
                if self._spec.draft_path or kind in self._config.spec_types:
                    raise
                # Nobody asked for these layers, so the model must still load.
                self.degraded.append(f"The model's MTP layers are not used. {error}")
        return drafters


def _less(wishes: Wishes, size: int, *, on_gpu: bool) -> Wishes:
    if on_gpu:
        return replace(wishes, reserved_gpu_bytes=wishes.reserved_gpu_bytes + size)
    return replace(wishes, reserved_host_bytes=wishes.reserved_host_bytes + size)


def _files_by_kind(spec: ModelSpec) -> dict[str, Path]:
    config, draft = spec.recipe.speculative_config, spec.draft_path
    names = config.spec_types
    main = read_contents(spec.main_path)
    if main.architecture in _KINDS or (main.mtp_bytes and not main.has_trunk):
        raise ModelLoadError(
            f"{spec.main_path.name} is a draft head, not a model. Name it as the draft_model, "
            "beside the model that it was trained for."
        )
    files = {_kind_of(draft, names): draft} if draft else {}
    looking = "auto" in names and config.draft_max > 0 and not draft
    if "draft-mtp" not in files and (looking or "draft-mtp" in names):
        # A draft_model that no chosen drafter would run is a mistake to report.
        unused = draft and not {"auto", *files}.intersection(names)
        runnable = main.architecture in MTP_ARCHITECTURES or "draft-mtp" in names
        if main.mtp_bytes and runnable and not unused:
            files = {"draft-mtp": spec.main_path, **files}
    for name in names:
        if name.startswith("draft-") and name not in files:
            raise ModelLoadError(_why_missing(name, spec))
    return files


def _kind_of(path: Path, names: tuple[str, ...]) -> str:
    contents = read_contents(path)
    if contents.is_dspark:
        return "draft-dspark"
    # A whole model with MTP layers can draft either way.
    wants_mtp = "draft-mtp" in names and "draft-simple" not in names
    if contents.mtp_bytes and (wants_mtp or not contents.has_trunk):
        return "draft-mtp"
    return _KINDS.get(contents.architecture, "draft-simple")


def _why_missing(name: str, spec: ModelSpec) -> str:
    if draft := spec.draft_path:
        return (
            f"spec_type names {name}, but {draft.name} is for {_kind_of(draft, ())}. "
            "Name that, or auto, or choose another draft_model."
        )
    if name == "draft-mtp":
        return (
            f"spec_type draft-mtp needs MTP layers, and {spec.main_path.name} has none. Use a GGUF "
            "that keeps them, or name a separate MTP file as the draft_model."
        )
    return f"spec_type {name} needs a draft_model."
