"""All that depends on the operating system: Linux, macOS or Windows.

It imports little, since the helper processes that use it must start quickly.
"""

from foredraft.platform.gpus import compile_command, dedicated_gpu_memory, gpu_backend_hint
from foredraft.platform.libraries import (
    find_symbol,
    library_at,
    return_freed_memory,
    share_symbols,
    shared_library_name,
)
from foredraft.platform.limits import (
    limit_memory,
    processor_time_limit,
    ran_out_of_time,
    usable_cores,
)
from foredraft.platform.memory import (
    address_space_left,
    address_space_used,
    available_memory,
    locked_memory,
)
from foredraft.platform.processes import (
    SINGLE_THREADED_BLAS,
    TERMINAL_SIGNALS,
    describe_ending,
    detached,
    die_with_parent,
    fatal_signal,
    inherited_socket,
    lasting_imports,
    name_process,
    resident_bytes,
    socket_pair,
    start_with_socket,
    wait_for_stdin_to_close,
)

__all__ = [
    "SINGLE_THREADED_BLAS",
    "TERMINAL_SIGNALS",
    "address_space_left",
    "address_space_used",
    "available_memory",
    "compile_command",
    "dedicated_gpu_memory",
    "describe_ending",
    "detached",
    "die_with_parent",
    "fatal_signal",
    "find_symbol",
    "gpu_backend_hint",
    "inherited_socket",
    "lasting_imports",
    "library_at",
    "limit_memory",
    "locked_memory",
    "name_process",
    "processor_time_limit",
    "ran_out_of_time",
    "resident_bytes",
    "return_freed_memory",
    "share_symbols",
    "shared_library_name",
    "socket_pair",
    "start_with_socket",
    "usable_cores",
    "wait_for_stdin_to_close",
]
