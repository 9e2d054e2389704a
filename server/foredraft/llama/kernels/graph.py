"""Small ggml graphs, built from arrays and run on a chosen device, without a model."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from foredraft.llama.library import call, call_for_text
from foredraft.llama.pinned import facts, structs

_CONTEXT_BYTES = 1 << 18

Type = GGMLQuantizationType
FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)
CODEBOOK_TYPES = (Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S)
PACKED_TYPES = (
    Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.Q2_K, Type.Q3_K, Type.Q4_K,
    Type.Q5_K, Type.Q6_K, *CODEBOOK_TYPES, Type.IQ4_NL, Type.IQ4_XS, Type.MXFP4,
)  # fmt: skip
_ARRAY_TYPES = {"float32": Type.F32, "float16": Type.F16, "int32": Type.I32, "int64": Type.I64}


def ggml_version() -> str:
    return call_for_text("version")


def stock_device() -> int:
    device: int = call("backend_reg_dev_get", call("backend_cpu_reg"), 0)
    return device


def encode(values: NDArray[np.float32], kind: int) -> NDArray[np.uint8]:
    """The bytes of each row of `values` in a ggml type."""
    width = values.shape[-1]
    row_bytes = call("row_size", kind, width, returns=c_size_t)
    encoded = np.empty((*values.shape[:-1], row_bytes), np.uint8)
    rows = values.size // width
    call("quantize_chunk", kind, np.ascontiguousarray(values), encoded, 0, rows, width, None)
    return encoded


def random_weights(kind: int, rows: int, width: int, mean: float = 0) -> NDArray[np.uint8]:
    """The same ones each time, encoded. Those of a codebook have no `mean`."""
    random = np.random.default_rng(0)
    if kind not in CODEBOOK_TYPES:
        return encode(random.normal(mean, 1, (rows, width)).astype(np.float32), kind)
    # Their encoders first build tables, which takes long. Any bytes after the factor are valid.
    weights, size = GGML_QUANT_SIZES[Type(kind)]
    blocks = random.integers(0, 256, (rows * width // weights, size), np.uint8)
    blocks[:, :2] = random.uniform(0.005, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def decode(encoded: NDArray[np.uint8], kind: int) -> NDArray[np.float32]:
    """The reverse of `encode`. Raises `ValueError` for a type that does not hold reals."""
    if kind == Type.F32:
        return encoded.view(np.float32)
    traits = structs.ggml_type_traits.from_address(call("get_type_traits", kind))
    if not traits.to_float:
        raise ValueError(f"ggml cannot decode {traits.type_name.decode()}")
    width = encoded.shape[-1] // traits.type_size * traits.blck_size
    values = np.empty((*encoded.shape[:-1], width), np.float32)
    traits.to_float(np.ascontiguousarray(encoded).ctypes, values.ctypes, values.size)
    return values


def view_of(tensor: int, count: int) -> NDArray[np.int32]:
    """A tensor's own memory, as 32-bit values."""
    values = (ctypes.c_int32 * count).from_address(call("get_data", tensor))
    return np.frombuffer(memoryview(values), np.int32)


class Graph:
    """Owns tensors and the operations on them. Shapes are numpy's: ggml's reversed."""

    def __init__(self, device: int, threads: int = 1) -> None:
        self._device, self.threads = device, threads
        self._cleanup = ExitStack()
        self._context = call("init", structs.ggml_init_params(_CONTEXT_BYTES, None, True))
        self._cleanup.callback(call, "free", self._context)
        self._backend = call("backend_dev_init", device, None)
        self._cleanup.callback(call, "backend_free", self._backend)
        if set_threads := self._device_function("set_n_threads", None, c_void_p, c_int):
            set_threads(self._backend, threads)
        self._graph = call("new_graph", self._context)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def input(self, array: NDArray[Any]) -> int:
        tensor = self._new_tensor(_ARRAY_TYPES[array.dtype.name], array.shape)
        self._place(tensor, call("backend_dev_buffer_type", self._device))
        self._fill(tensor, array)
        return tensor

    def weights(self, encoded: NDArray[np.uint8], kind: int, *, repack: bool = True) -> int:
        """A matrix from `encode`, placed as llama.cpp would: in the first buffer that suits it."""
        shape = self._shape_of(encoded, kind)
        tensor = self._new_tensor(kind, shape)
        buffer_type = self.repacking_buffer_type(kind, shape)
        if not (repack and buffer_type):
            buffer_type = call("backend_dev_buffer_type", self._device)
        buffer = self._place(tensor, buffer_type)
        call("backend_buffer_set_usage", buffer, facts.GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
        self._fill(tensor, encoded)
        return tensor

    def cache(self, encoded: NDArray[np.uint8], kind: int, role: str) -> int:
        """A layer's keys ("k") or values ("v"), by cell, named as llama.cpp names them."""
        tensor = self._new_cache(kind, self._shape_of(encoded, kind), role)
        self._place(tensor, call("backend_dev_buffer_type", self._device))
        self._fill(tensor, encoded)
        return tensor

    def apply(self, operation: str, *arguments: Any) -> int:
        """Add `ggml_<operation>`, and return its result."""
        result: int = call(operation, self._context, *arguments)
        return result

    def include(self, tensor: int) -> None:
        """Have `evaluate` compute this tensor too, before any that is included later."""
        call("build_forward_expand", self._graph, tensor)

    def nodes(self) -> list[int]:
        count = call("graph_n_nodes", self._graph, returns=c_int)
        return [call("graph_node", self._graph, index) for index in range(count)]

    def evaluate(self, tensor: int) -> NDArray[np.float32]:
        """Compute a tensor of floats, and return its values in a flat array."""
        self.include(tensor)
        if buffer := call("backend_alloc_ctx_tensors", self._context, self._backend):
            self._cleanup.callback(call, "backend_buffer_free", buffer)
        self.recompute()
        values = np.empty(call("nelements", tensor, returns=c_int64), np.float32)
        call("backend_tensor_get", tensor, values, 0, values.nbytes)
        return values

    def recompute(self) -> None:
        if call("backend_graph_compute", self._backend, self._graph, returns=c_int):
            raise MemoryError("ggml could not compute the graph")

    def _device_function(self, name: str, *signature: Any) -> Any:
        registration = call("backend_dev_backend_reg", self._device)
        symbol = f"ggml_backend_{name}".encode()
        address = call("backend_reg_get_proc_address", registration, symbol)
        return ctypes.CFUNCTYPE(*signature)(address) if address else None

    def _shape_of(self, encoded: NDArray[np.uint8], kind: int) -> tuple[int, ...]:
        blocks = encoded.shape[-1] // call("type_size", kind, returns=c_size_t)
        return (*encoded.shape[:-1], blocks * call("blck_size", kind, returns=c_int64))

    def _new_cache(self, kind: int, shape: Sequence[int], role: str) -> int:
        tensor: int = call("set_name", self._new_tensor(kind, shape), f"cache_{role}_l0".encode())
        return tensor

    def _new_tensor(self, kind: int, shape: Sequence[int]) -> int:
        return self.apply("new_tensor", kind, len(shape), np.array(shape[::-1], np.int64))

    def _place(self, tensor: int, buffer_type: int) -> int:
        size = call("backend_buft_get_alloc_size", buffer_type, tensor, returns=c_size_t)
        buffer: int = call("backend_buft_alloc_buffer", buffer_type, size)
        if not buffer:
            raise MemoryError(f"ggml could not allocate {size} bytes")
        self._cleanup.callback(call, "backend_buffer_free", buffer)
        call("backend_tensor_alloc", buffer, tensor, call("backend_buffer_get_base", buffer))
        return buffer

    def _fill(self, tensor: int, array: NDArray[Any]) -> None:
        call("backend_tensor_set", tensor, np.ascontiguousarray(array), 0, array.nbytes)

    def repacking_buffer_type(self, kind: int, shape: Sequence[int]) -> int | None:
        list_types = self._device_function(
            "dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p
        )
        if not list_types:
            return None
        for buffer_type in list_types(self._device):
            if not buffer_type or can_multiply(self._device, kind, shape, buffer_type):
                break
        found: int | None = buffer_type
        return found


def cache_overhead(device: int, role: str) -> float:
    """What a device allocates for F16 keys ("k") or values ("v"), over the size of their cells."""
    with Graph(stock_device()) as graph:
        cache = graph._new_cache(Type.F16, (1024, 1024), role)
        buffer_type = call("backend_dev_buffer_type", device)
        allocated: int = call("backend_buft_get_alloc_size", buffer_type, cache, returns=c_size_t)
        return allocated / int(call("nbytes", cache, returns=c_size_t))


def can_multiply(device: int, kind: int, shape: Sequence[int], buffer_type: int = 0) -> bool:
    """Whether a device takes such a matrix, from a buffer of that type if one is given."""
    with Graph(stock_device()) as graph:
        matrix = graph._new_tensor(kind, shape)
        if buffer_type:
            graph._place(matrix, buffer_type)
        product = graph.apply("mul_mat", matrix, graph._new_tensor(Type.F32, shape))
        return bool(call("backend_dev_supports_op", device, product, returns=c_bool))
