"""Files and folders."""

import os
import sys
from pathlib import Path


def sync_folder(folder: Path) -> None:
    """Makes a rename in it outlast a power cut. Windows cannot open a folder, and journals them."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
