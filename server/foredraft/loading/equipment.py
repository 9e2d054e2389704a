"""Opens what an engine has beside its model: the disk cache and the image projector."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from foredraft.contracts.cache_folder import conversations_folder
from foredraft.contracts.gguf_header import parts
from foredraft.contracts.model import EngineInfo, ModelSpec
from foredraft.contracts.runner import Runner
from foredraft.engine.equipment import Equipment
from foredraft.kv_cache.disk import DiskStore
from foredraft.llama.devices import Device
from foredraft.llama.pinned.state_layout import StateLayout, probe_layout
from foredraft.llama.runner import LlamaRunner

# Unless the recipe says otherwise, a model's conversations take this share of the free disk.
_DISK_SHARE, _MOST_DISK_BYTES = 0.25, 20 << 30
# A model that has saved nothing for this long has probably been removed.
_ABANDONED_SECONDS = 30 * 24 * 3600
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def equip(
    spec: ModelSpec,
    info: EngineInfo,
    target: LlamaRunner,
    runner: Runner,
    devices: Sequence[Device],
) -> Equipment:
    """`runner` is `target` or its wrapper."""
    layout, projector = probe_layout(runner), None
    if spec.mmproj_path:
        # It loads mtmd, which a build of the bindings may lack.
        from foredraft.llama.projector import Projector

        projector = Projector(
            spec.mmproj_path,
            target.model,
            _identity(spec.mmproj_path),
            threads=target.settings.batch_threads,
            device=next((d.handle for d in devices if d.backend != "RPC"), None),
        )
    return Equipment(layout, _open_disk(spec, info, layout), projector, target.suppressed_tokens())


def _open_disk(spec: ModelSpec, info: EngineInfo, layout: StateLayout | None) -> DiskStore | None:
    options = spec.recipe.recipe_options
    if spec.cache_folder is None or options.cache_disk_mb == 0:
        return None
    folder = conversations_folder(spec.cache_folder, spec.main_path)
    _remove_abandoned(spec.cache_folder, folder)
    budget = options.cache_disk_mb << 20 if options.cache_disk_mb else _default_budget(folder)
    # All that changes a bit of a cell, so that a restart changes no token.
    facts = [
        _identity(spec.main_path),
        [(_identity(adapter.path), adapter.scale) for adapter in spec.lora],
        [item for item in options if item[0].startswith(("cache_type", "rope", "yarn"))],
        layout and layout.signature,
        (info.device, info.gpu_layers, info.kernels, info.flash_attn),
        (version("llama-cpp-python"), version("foredraft")),
    ]
    head = (info.drafters, spec.draft_path and _identity(spec.draft_path))
    return DiskStore(folder, budget, repr(facts).encode(), repr(head).encode())


def _default_budget(folder: Path) -> int:
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))  # noqa: PTH110
    free = shutil.disk_usage(nearest).free
    with contextlib.suppress(OSError):
        free += sum(file.stat().st_size for file in folder.iterdir())
    return min(_MOST_DISK_BYTES, int(_DISK_SHARE * free))


def _remove_abandoned(cache_folder: Path, own: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in cache_folder.iterdir():
            if folder != own and time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


def _identity(path: Path) -> bytes:
    """Hashing gigabytes would take too long, so it is the size, the time and samples throughout."""
    digest = hashlib.sha256()
    for part in (path.with_name(name) for name in parts(path.name)):
        with part.open("rb") as file:
            status = os.fstat(file.fileno())
            digest.update(repr((status.st_size, status.st_mtime_ns)).encode())
            for sample in range(_SAMPLES):
                file.seek(status.st_size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
