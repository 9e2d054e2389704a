"""Names the settings of another server that a request made and that have no effect here."""

from collections.abc import Mapping
from typing import Any

# Samplers that Foredraft lacks, and the values at which they do nothing there either.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "samplers": ([],),
}
# Ollama sets these for each request. Here they are the recipe's, or measured.
_OF_THE_LOAD = ("num_ctx", "num_batch", "num_gpu", "num_thread", "num_keep", "main_gpu", "use_mmap")


def ignored_settings(given: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """The `ignored` field of a reply, or nothing. Refusing them would break whole clients."""
    names = [
        name
        for name, value in (given or {}).items()
        if value is not None and (name in _OF_THE_LOAD or value not in _NEUTRAL.get(name, (value,)))
    ]
    return {"ignored": names} if names else {}
