"""llama.cpp's own account of a context's memory, which it also gives for a dry run.

`llama_get_memory_breakdown` returns a C++ `std::map`. Its tree is read in place, since a shim
would make a compiler a condition for loading any model. The C++ libraries keep these layouts
fixed as part of their ABIs.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp

from foredraft.llama import library
from foredraft.llama.devices import Device

HOST = "CPU"

_ITANIUM_NAME = "_Z26llama_get_memory_breakdownPK13llama_context"
_MSVC_NAME = (
    "?llama_get_memory_breakdown@@YA?AV?$map@PEAUggml_backend_buffer_type@@"
    "Ullama_memory_breakdown_data@@U?$less@PEAUggml_backend_buffer_type@@@std@@V?$allocator@"
    "U?$pair@QEAUggml_backend_buffer_type@@Ullama_memory_breakdown_data@@@std@@@4@@std@@"
    "PEBUllama_context@@@Z"
)
# In each library a node is four words of links and colour, then the key and the value.
_Node = ctypes.c_size_t * 8


class _Map(ctypes.Structure):
    """As large as libstdc++'s, the largest, and so returned through a hidden pointer."""

    _fields_ = (("words", ctypes.c_size_t * 6),)


@dataclass(frozen=True)
class Usage:
    """Bytes on one device."""

    weights: int = 0
    cache: int = 0
    compute: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.weights + other.weights, self.cache + other.cache, self.compute + other.compute
        )


def memory_breakdown(
    context: llama_cpp.llama_context_p, devices: Sequence[Device]
) -> dict[str, Usage]:
    """By the name of each of `devices`, and `HOST` for the rest, with the model's weights."""
    handle = ctypes.c_void_p
    is_host = library.ggml("ggml_backend_buft_is_host", ctypes.c_bool, handle)
    device_of = library.ggml("ggml_backend_buft_get_device", handle, handle)
    names = {device.handle: device.name for device in devices}
    usage = dict.fromkeys([*names.values(), HOST], Usage())
    for buffer_type, *sizes in _entries(context):
        # A GPU also owns a type of pinned buffer, which is in the host's memory.
        name = HOST if is_host(buffer_type) else names.get(device_of(buffer_type), HOST)
        usage[name] += Usage(*sizes)
    return usage


def _entries(context: llama_cpp.llama_context_p) -> Iterator[list[int]]:
    """The few nodes are never freed: only C++ could."""
    try:
        function = library.ggml(_ITANIUM_NAME, _Map, ctypes.c_void_p)
    except AttributeError:
        head = library.ggml(_MSVC_NAME, _Map, ctypes.c_void_p)(context).words[0]
        return _walk(_Node.from_address(head)[1], left=0, right=2, end=head)
    return itanium_entries(function(context).words)


def itanium_entries(words: Any) -> Iterator[list[int]]:
    # Where libc++ keeps the root, libstdc++ keeps its header's colour: a 32-bit zero.
    if words[1] & 0xFFFFFFFF:
        return _walk(words[1], left=0, right=1)
    return _walk(words[2], left=2, right=3)


def _walk(address: int, left: int, right: int, end: int = 0) -> Iterator[list[int]]:
    if address != end:
        node = _Node.from_address(address)
        yield from _walk(node[left], left, right, end)
        yield node[4:]
        yield from _walk(node[right], left, right, end)
