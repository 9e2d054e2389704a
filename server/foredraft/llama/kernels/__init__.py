"""CPU kernels for verifying drafts, loaded into llama.cpp as a ggml back end."""

from dataclasses import dataclass

import llama_cpp


@dataclass(frozen=True)
class KernelStatus:
    """Which kernels run in this process."""

    active: bool
    name: str
    reason: str | None


def activate(*, invariant: bool = False) -> KernelStatus:
    """Choose the kernels. Call it after `llama_backend_init` and before any model loads."""
    return KernelStatus(active=False, name="stock", reason="not built")


def prepare_model_params(params: llama_cpp.llama_model_params) -> None:
    """Apply the load settings that the active kernels need."""


def is_batch_invariant() -> bool:
    """Whether every pass so far gave each row a result independent of its batch."""
    return False
