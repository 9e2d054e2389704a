"""ggml RPC servers on loopback. To llama.cpp each is a GPU, though it computes on the CPU.

A server takes one client at a time, and a loaded model stays connected. So give each test its own.
"""

import ctypes
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

GIB = 1 << 30
_used_ports = set()


@contextmanager
def rpc_servers(*memories):
    """Yields a HOST:PORT for each size, in bytes, which that server reports as its free memory."""
    with ExitStack() as stack:
        ports = [_new_port() for _ in memories]
        servers = []
        for port, memory in zip(ports, memories, strict=True):
            # -P keeps this folder's modules from hiding others.
            command = [sys.executable, "-P", __file__, _library(), str(port), str(int(memory))]
            servers.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(servers[-1].kill)
        for server, port in zip(servers, ports, strict=True):
            _wait_until_listening(server, port)
        yield tuple(f"127.0.0.1:{port}" for port in ports)


def _new_port():
    """ggml remembers an address, and may hold a dead connection to it."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _used_ports:
            _used_ports.add(port)
            return port


def _library():
    import llama_cpp

    return llama_cpp.llama_cpp._lib._name


def _wait_until_listening(server, port):
    while server.poll() is None:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            time.sleep(0.02)
    raise RuntimeError(f"The RPC server exited with status {server.returncode}.")


def _serve(library_path, port, memory):
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library = ctypes.CDLL(library_path)
    quiet = ctypes.CFUNCTYPE(None, ctypes.c_int, pointer, pointer)(lambda *_: None)
    library.ggml_log_set(quiet, None)
    library.ggml_backend_dev_by_type.restype = pointer

    @ctypes.CFUNCTYPE(None, pointer, ctypes.POINTER(size), ctypes.POINTER(size))
    def report_memory(_device, free, total):
        free[0] = total[0] = memory

    cpu = library.ggml_backend_dev_by_type(0)
    # A device begins with its functions, of which get_memory is the third.
    (pointer * 3).from_address(cpu)[2] = ctypes.cast(report_memory, pointer)
    library.ggml_backend_rpc_start_server(
        f"127.0.0.1:{port}".encode(), None, size(1), size(1), (pointer * 1)(cpu)
    )


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
