"""Whether a model's logits are the same whatever else a pass holds, and if not, why."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.contracts.runner import BatchEntry, PendingPass, Rows
from foredraft.llama import kernels
from foredraft.llama.kernels import KernelStatus
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.fit.layout import Layout


def known_variance(layout: Layout, status: KernelStatus, flash_attn: bool) -> str | None:
    """What rules batch invariance out before any pass has run."""
    if layout.devices:
        return f"the kernels of {layout.device_name} round differently for each batch size"
    if not status.active:
        return f"llama.cpp's own kernels run: {status.reason}"
    return None if flash_attn else "flash attention is off"


class WatchedRunner(LlamaRunner):
    """The kernels' record is for the whole process, so this reads it around its own passes."""

    def submit(self, entries: Sequence[BatchEntry], *, candidates: bool = False) -> PendingPass:
        if self.variance:
            return super().submit(entries, candidates=candidates)
        # Whatever is there came from a draft.
        kernels.take_variance()
        pending = super().submit(entries, candidates=candidates)

        def finish() -> Rows:
            rows = pending.finish()
            self.variance = kernels.take_variance()
            return rows

        return replace(pending, finish=finish)
