"""From how many rows a GPU computes the CPU's experts, which it must first upload.

ggml's back ends do so from 32 rows, as suits a dense matrix. But each expert sees only a small
share of the rows, so the CPU often stays faster up to several hundred. ggml reads its own setting
once, for all operations alike, before anything can be timed. So this wraps the device's function.
"""

import ctypes
from collections.abc import Iterable

from foredraft.llama.library import call
from foredraft.llama.pinned import facts, structs

NEVER = 1 << 30
_Offloads = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.POINTER(structs.ggml_tensor))
# The experts' matrices and biases. Both have a pass's rows as their third dimension.
_EXPERT_OPERATIONS = (facts.GGML_OP_MUL_MAT_ID, facts.GGML_OP_ADD_ID)

# By device: its own function, and the fewest rows.
_wrapped: dict[int, tuple[int, int]] = {}


def uploads_experts(device: int) -> bool:
    """Whether it would for any number of rows. An RPC device never does."""
    node = structs.ggml_tensor(op=facts.GGML_OP_MUL_MAT_ID, ne=(1, 1, NEVER, 1))
    return bool(call("backend_dev_offload_op", device, ctypes.byref(node), returns=ctypes.c_bool))


def upload_from(devices: Iterable[int], rows: int) -> None:
    """For every context of the process, from the next graph that it builds. No device uploads for
    fewer rows than it would by itself."""
    wrapper = ctypes.cast(_WRAPPER, ctypes.c_void_p).value
    for device in devices:
        functions = structs.ggml_backend_device.from_address(device).iface
        own = _wrapped[device][0] if functions.offload_op == wrapper else functions.offload_op
        if own:
            _wrapped[device], functions.offload_op = (own, rows), wrapper


def _offloads(device: int, node: "ctypes._Pointer[structs.ggml_tensor]") -> bool:
    own, rows = _wrapped[device]
    if node.contents.op in _EXPERT_OPERATIONS and node.contents.ne[2] < rows:
        return False
    return bool(_Offloads(own)(device, node))


_WRAPPER = _Offloads(_offloads)
