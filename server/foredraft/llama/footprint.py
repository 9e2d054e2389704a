"""How much memory a model and its context will take, found without allocating any."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from foredraft.llama import library
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner

_MEBIBYTE = 1 << 20
# llama.cpp's memory breakdown is a C++ map, so the sizes are read from its log: one line for each
# cache or recurrent state, and one for each compute buffer, which may be reported more than once.
_CACHE = re.compile(r"\bsize =\s*([\d.]+) MiB")
_COMPUTE = re.compile(r"(\S+) compute buffer size =\s*([\d.]+) MiB")


class Footprint:
    def __init__(
        self,
        path: Path,
        open_context: Callable[[LlamaModel, ContextSettings], LlamaRunner] = LlamaRunner,
        *,
        load_mtp: bool = False,
    ) -> None:
        self.model = LlamaModel(path, load_mtp=load_mtp, dry_run=True)
        self._open_context = open_context

    def context_bytes(self, settings: ContextSettings) -> int:
        with library.transcript() as lines:
            self._open_context(self.model, settings).close()
        caches = [_CACHE.search(line) for line in lines if "buffer size" not in line]
        compute = {found[1]: found[2] for line in lines if (found := _COMPUTE.search(line))}
        sizes = [*(found[1] for found in caches if found), *compute.values()]
        return int(sum(map(float, sizes)) * _MEBIBYTE)

    def cell_bytes(self, settings: ContextSettings) -> float:
        """What one more token of context takes."""
        small, large = (
            self.context_bytes(replace(settings, cells=cells)) for cells in (1024, 2048)
        )
        return max(0, large - small) / 1024

    def close(self) -> None:
        self.model.close()
