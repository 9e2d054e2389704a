"""How a user of this system compiles llama.cpp."""

import sys


def compile_command(backend: str | None = None) -> str:
    """To be run in a checkout. Windows has no make."""
    if sys.platform == "win32":
        return r"py scripts\install.py --test-tools" + (f" --backend {backend}" if backend else "")
    return "make install" + (f" BACKEND={backend}" if backend else "")
