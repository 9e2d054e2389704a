"""Tells whether a model's files are still the ones that were opened."""

from pathlib import Path
from typing import NamedTuple

from foredraft.contracts.gguf_header import parts
from foredraft.contracts.model import ModelSpec


class FileIdentity(NamedTuple):
    path: Path
    # The device and the inode. None for a file that is missing.
    inode: tuple[int, int] | None = None
    size: int = 0
    modified_ns: int = 0

    @classmethod
    def of(cls, path: Path) -> "FileIdentity":
        try:
            status = path.stat()
        except OSError:
            return cls(path)
        return cls(path, (status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)

    @property
    def changed(self) -> bool:
        return self.of(self.path) != self

    @property
    def overwritten(self) -> bool:
        """A process that has mapped the file sees such a change. It does not see a rename."""
        now = self.of(self.path)
        return now != self and now.inode == self.inode


def identify(spec: ModelSpec) -> tuple[FileIdentity, ...]:
    """Every file that a load reads, the one with the tokenizer first."""
    named = [spec.main_path, spec.draft_path, spec.mmproj_path, *(each.path for each in spec.lora)]
    return tuple(FileIdentity.of(Path(part)) for path in named if path for part in parts(str(path)))
