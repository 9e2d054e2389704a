"""A file that is still read after its load, and so must not be written over."""

import os
import weakref
import zlib
from pathlib import Path

from foredraft.contracts.errors import ModelFileChangedError

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class WatchedFile:
    """It follows the open file and not its name, so a rename or a removal changes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path.open("rb", buffering=0)
        weakref.finalize(self, self.file.close)
        self._status = os.fstat(self.file.fileno())
        self._checksum = self._sample()
        self.changed = False

    def check(self) -> None:
        """Call it after reading. A write sets the file's time before it changes a byte, so what
        was read is sound if this returns."""
        was, now = self._status, os.fstat(self.file.fileno())
        if (now.st_size, now.st_mtime_ns) != (was.st_size, was.st_mtime_ns):
            self.changed = True
        elif now.st_ctime_ns != was.st_ctime_ns:
            # A rename or a new owner does this, but so does a copy that sets the old time again.
            self._status = now
            self.changed |= self._sample() != self._checksum
        if self.changed:
            raise ModelFileChangedError(self.path)

    def _sample(self) -> int:
        checksum = 0
        for sample in range(_SAMPLES):
            self.file.seek(self._status.st_size * sample // _SAMPLES)
            checksum = zlib.crc32(self.file.read(_SAMPLE_BYTES), checksum)
        return checksum
