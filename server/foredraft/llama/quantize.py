"""Quantizes a GGUF with llama.cpp's own quantizer."""

import ctypes
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

import llama_cpp

from foredraft import platform
from foredraft.contracts.errors import DownloadError
from foredraft.llama import library

# The types that need no importance matrix, with an upper bound on their bits per weight.
BITS_PER_WEIGHT = {
    "Q2_K": 6, "Q3_K_S": 6, "Q3_K_M": 6, "Q3_K_L": 6, "IQ4_XS": 6, "IQ4_NL": 6, "Q4_0": 6,
    "Q4_1": 6, "Q4_K_S": 7, "Q4_K_M": 7, "Q5_0": 7, "Q5_1": 7, "Q5_K_S": 7, "Q5_K_M": 7,
    "Q6_K": 9, "Q8_0": 9, "F16": 16, "BF16": 16, "F32": 32,
}  # fmt: skip

_BUFFER_BYTES = 256 << 20


class _TensorCounter(logging.Handler):
    """The quantizer has no progress callback, but logs "[ 12/ 290] name" for each tensor."""

    def __init__(self, on_tensor: Callable[[int, int], None]) -> None:
        super().__init__()
        self._on_tensor = on_tensor

    def emit(self, record: logging.LogRecord) -> None:
        if counted := re.match(r"\[ *(\d+)/ *(\d+)\]", record.getMessage()):
            self._on_tensor(int(counted[1]), int(counted[2]))


def quantize(
    source: Path, destination: Path, quant: str, on_tensor: Callable[[int, int], None]
) -> None:
    """`on_tensor` gets the number of the tensor in hand, and the total."""
    library.initialize()
    params = llama_cpp.llama_model_quantize_default_params()
    kind = "ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{kind}")
    params.max_buf_size = _BUFFER_BYTES
    params.nthread = platform.usable_cores()
    log, counter = logging.getLogger("foredraft.llama"), _TensorCounter(on_tensor)
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(counter)
    try:
        status = llama_cpp.llama_model_quantize(
            os.fsencode(source), os.fsencode(destination), ctypes.byref(params)
        )
    finally:
        log.removeHandler(counter)
        log.setLevel(level)
    if status != 0:
        raise DownloadError(f"Cannot quantize to {quant}: {library.take_errors()}")
