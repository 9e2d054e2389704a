"""What a model and its drafts would take on each device, found without allocating any of it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import ModelSpec
from foredraft.llama.breakdown import HOST, Usage, memory_breakdown
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.devices import Device
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.drafters.loader import WeightsLoader
from foredraft.loading.fit.budget import Footprint
from foredraft.loading.fit.layout import Layout, Tensors

_FLASH_ATTN_AUTO = -1
# An estimate of the image encoder's buffers, as a share of its weights.
_PROJECTOR_COMPUTE = 0.3


@dataclass(frozen=True)
class Sizes:
    target: Footprint
    drafts: Mapping[WeightsLoader, Footprint]
    # What the learned drafter holds on the host for one API key, with its head start.
    learned_bytes: int = 0

    @property
    def speculation(self) -> Footprint:
        return _added([*self.drafts.values(), {HOST: Usage(cache=self.learned_bytes)}])

    @property
    def total(self) -> Footprint:
        return _added([self.target, self.speculation])


class DryModel:
    """A GGUF loaded without its weights, in one layout at a time."""

    def __init__(self, path: Path, *, load_mtp: bool) -> None:
        self._path, self._load_mtp, self._layout = path, load_mtp, Layout()
        self.model = LlamaModel(path, load_mtp=load_mtp, dry_run=True)
        loaded = self.model.all_layers if load_mtp else self.model.layers
        sizes, layers = read_model_header(path).tensor_bytes, self.model.all_layers
        self.tensors = Tensors(sizes, layers + 1, loaded, layers - self.model.layers)

    def laid_out(self, layout: Layout) -> LlamaModel:
        if layout != self._layout:
            model = LlamaModel(
                self._path,
                layout.devices,
                layout.gpu_layers,
                split=layout.split,
                load_mtp=self._load_mtp,
                dry_run=True,
            )
            self.close()
            self.model, self._layout = model, layout
        return self.model

    def close(self) -> None:
        self.model.close()


class DryRuns:
    def __init__(self, spec: ModelSpec, loaders: Sequence[WeightsLoader]) -> None:
        self._spec, self.loaders = spec, loaders
        with ExitStack() as stack:

            def opened(path: Path, load_mtp: bool) -> DryModel:
                return stack.enter_context(closing(DryModel(path, load_mtp=load_mtp)))

            self.target = opened(spec.main_path, any(each.in_main_file for each in loaders))
            self.target.model.check_generates_text()
            # The drafts that have a layout of their own.
            self.drafts = {
                loader: opened(loader.path, loader.load_mtp)
                for loader in loaders
                if loader.runs_in_llama and not loader.in_main_file
            }
            self.close = stack.pop_all().close

    def measure(
        self, layout: Layout, settings: ContextSettings, drafts: Mapping[WeightsLoader, Layout]
    ) -> Sizes:
        """A draft that `drafts` leaves out is on the CPU, or where its target is if in its file."""
        with closing(LlamaRunner(self.target.laid_out(layout), settings)) as target:
            own = _added([_footprint(target, layout.devices), self._attachments(layout)])
            return Sizes(
                own,
                {
                    loader: self._measure_draft(
                        loader, target, layout, drafts.get(loader, Layout())
                    )
                    for loader in self.loaders
                },
            )

    def _measure_draft(
        self, loader: WeightsLoader, target: LlamaRunner, target_layout: Layout, layout: Layout
    ) -> Footprint:
        if not loader.runs_in_llama:
            return {HOST: Usage(loader.path.stat().st_size)}
        model = target.model if loader.in_main_file else self.drafts[loader].laid_out(layout)
        with closing(loader.open_context(model, layout, target)) as draft:
            # A head also computes wherever the target keeps what it borrows.
            footprint = _footprint(draft, [*layout.devices, *target_layout.devices])
        if loader.in_main_file:
            footprint = {name: replace(usage, weights=0) for name, usage in footprint.items()}
        homes = self.target.tensors.homes(target_layout)
        return _added([footprint, *loader.feature_buffers(model, layout, target, homes)])

    def _attachments(self, layout: Layout) -> Footprint:
        """An adapter's tensors go beside those that they change."""
        homes = self.target.tensors.homes(layout)
        size = sum(adapter.path.stat().st_size for adapter in self._spec.lora)
        adapters = {home: Usage(size * homes.count(home) // len(homes)) for home in homes}
        if not self._spec.mmproj_path:
            return adapters
        # The projector takes the model's first local device.
        home = next((device.name for device in layout.devices if device.backend != "RPC"), HOST)
        size = self._spec.mmproj_path.stat().st_size
        return _added([adapters, {home: Usage(size, compute=int(_PROJECTOR_COMPUTE * size))}])

    def supports_flash_attn(self, layout: Layout, settings: ContextSettings) -> bool:
        """Forced on where a device lacks it, it would run on the CPU without a word. llama.cpp
        checks the devices only for `auto`, and tells of the result only by the buffers' sizes."""
        model, footprints = self.target.laid_out(layout), []
        for mode in (1, _FLASH_ATTN_AUTO):
            params = settings.native()
            params.flash_attn_type = mode
            with closing(LlamaRunner(model, settings, params)) as runner:
                footprints.append(_footprint(runner, layout.devices))
        return footprints[0] == footprints[1]


def cache_bytes(model: LlamaModel, settings: ContextSettings) -> int:
    with closing(LlamaRunner(model, settings)) as runner:
        return memory_breakdown(runner, ())[HOST].cache


def cell_bytes(model: LlamaModel, settings: ContextSettings) -> float:
    """What one more token of a long context takes in the cache."""
    small, large = (cache_bytes(model, replace(settings, cells=n)) for n in (16384, 32768))
    return (large - small) / 16384


def _footprint(runner: LlamaRunner, devices: Sequence[Device]) -> Footprint:
    # llama.cpp's account leaves out the buffer that it returns logits in. With a sampler on the
    # device it holds three more arrays of that size.
    arrays = 4 if runner.limits.candidates else 1
    logits = arrays * runner.limits.output_rows * runner.model.vocabulary.size * 4
    return _added([memory_breakdown(runner, devices), {HOST: Usage(compute=logits)}])


def _added(footprints: Iterable[Footprint]) -> Footprint:
    total: dict[str, Usage] = {}
    for footprint in footprints:
        for name, usage in footprint.items():
            total[name] = total.get(name, Usage()) + usage
    return total
