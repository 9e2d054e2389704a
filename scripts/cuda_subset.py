"""Narrows a copy of ggml's CUDA sources to the kernels that the GPU check uses. Stdlib only.

Most of the compile goes to attention for each head size, and to matmuls for each weight type. The
kernels that stay are unchanged. Other types go through cuBLAS, and other head sizes to the CPU.
"""

import re
from pathlib import Path

# Those of the tiny models and of the shaped one.
HEAD_SIZES = (64, 256)
WEIGHT_TYPES = ("GGML_TYPE_Q4_K", "GGML_TYPE_Q6_K", "GGML_TYPE_Q8_0")
SUMMARY = (
    f"CUDA is built with attention for the head sizes {HEAD_SIZES} only, and with its own matmuls "
    f"of many rows for {', '.join(WEIGHT_TYPES)}. cuBLAS has the other types."
)


def _among(name: str, values: tuple[object, ...]) -> str:
    return " || ".join(f"{name} == {value}" for value in values)


def _guard(file: Path, function: str, condition: str, otherwise: str) -> None:
    """Puts the function's body under an `if`. With `constexpr`, what that skips is not compiled."""
    definition = rf"(?ms)^((?:static )?\w+ {function}\([^)]*\) \{{\n)(.*?)^\}}$"
    guarded = rf"\1if {condition} {{\n\2}}\n{otherwise}\n}}"
    text, count = re.subn(definition, guarded, file.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{file} has {count} definitions of {function}")
    file.write_text(text, "utf-8")


def narrow(folder: Path) -> None:
    """`folder` is ggml-cuda."""
    heads, types = _among("DKQ", HEAD_SIZES), _among("type", WEIGHT_TYPES)
    for name, template, kept in (
        ("fattn-mma-f16.cuh", "ggml_cuda_flash_attn_ext_mma_f16_case", heads),
        ("fattn-tile.cuh", "ggml_cuda_flash_attn_ext_tile_case", heads),
        ("mmq.cuh", "mul_mat_q_case", types),
    ):
        _guard(folder / name, template, f"constexpr ({kept})", 'else GGML_ABORT("not compiled");')
    _guard(folder / "mmq.cu", "ggml_cuda_should_use_mmq", f"({types})", "return false;")
    _guard(
        folder / "fattn.cu",
        "ggml_cuda_get_best_fattn_kernel",
        f"({_among('dst->src[1]->ne[0]', HEAD_SIZES)})",
        "return BEST_FATTN_KERNEL_NONE;",
    )
