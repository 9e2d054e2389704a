"""Quantizes a GGUF with llama.cpp's own quantizer."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

import llama_cpp

from foredraft.contracts.errors import DownloadError
from foredraft.llama import library
from foredraft.llama.pinned.load_log import QUANTIZED_TENSOR
from foredraft.platform import limits

# The types that need no importance matrix, with an upper bound on their bits per weight.
BITS_PER_WEIGHT = {
    "Q2_K": 6, "Q3_K_S": 6, "Q3_K_M": 6, "Q3_K_L": 6, "IQ4_XS": 6, "IQ4_NL": 6, "Q4_0": 6,
    "Q4_1": 6, "Q4_K_S": 7, "Q4_K_M": 7, "Q5_0": 7, "Q5_1": 7, "Q5_K_S": 7, "Q5_K_M": 7,
    "Q6_K": 9, "Q8_0": 9, "F16": 16, "BF16": 16, "F32": 32,
}  # fmt: skip

_BUFFER_BYTES = 256 << 20


def quantize(
    source: Path, destination: Path, quant: str, on_tensor: Callable[[int, int], None]
) -> None:
    """`on_tensor` gets the number of the tensor in hand, and the total."""
    library.initialize()
    params = llama_cpp.llama_model_quantize_default_params()
    kind = "ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{kind}")
    params.max_buf_size = _BUFFER_BYTES
    params.nthread = limits.usable_cores()

    def report(line: str) -> None:
        # The quantizer has no callback for its progress.
        if counted := QUANTIZED_TENSOR.match(line):
            on_tensor(int(counted[1]), int(counted[2]))

    with library.listening(report):
        status = llama_cpp.llama_model_quantize(
            os.fsencode(source), os.fsencode(destination), ctypes.byref(params)
        )
    if status != 0:
        raise DownloadError(f"Cannot quantize to {quant}: {library.take_errors()}")
