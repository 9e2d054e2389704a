"""Names the settings of another server that a request made and that have no effect here."""

from collections.abc import Mapping
from typing import Any

# Ollama sets these for each request. Here they are the recipe's, or measured.
_OF_THE_LOAD = ("num_ctx", "num_batch", "num_gpu", "num_thread", "num_keep", "main_gpu", "use_mmap")


def ignored_settings(given: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """The `ignored` field of a reply, or nothing. Refusing them would break whole clients."""
    names = [
        name
        for name, value in (given or {}).items()
        # llama.cpp has removed tail-free sampling too.
        if value is not None and (name in _OF_THE_LOAD or (name == "tfs_z" and value != 1))
    ]
    return {"ignored": names} if names else {}
