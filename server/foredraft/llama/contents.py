"""What a GGUF holds, read before anything is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from foredraft.contracts.gguf_header import read_model_header


@dataclass(frozen=True)
class Contents:
    architecture: str
    # By name, over all the parts of a split file.
    tensor_bytes: Mapping[str, int]

    @property
    def has_trunk(self) -> bool:
        """False for a file that holds only a model's MTP layers."""
        return any(name.startswith("blk.0.") for name in self.tensor_bytes)

    @property
    def is_dspark(self) -> bool:
        """DSpark shares DFlash's architecture, and adds a Markov head."""
        return "markov_w1.weight" in self.tensor_bytes

    @property
    def mtp_bytes(self) -> int:
        """The size of the MTP layers; 0 where there are none."""
        names = [name for name in self.tensor_bytes if name.endswith(".nextn.eh_proj.weight")]
        layers = tuple(name.partition("nextn.")[0] for name in names)
        return sum(size for name, size in self.tensor_bytes.items() if name.startswith(layers))


def read_contents(path: Path) -> Contents:
    header = read_model_header(path)
    return Contents(header.architecture, {name: t.size for name, t in header.tensors.items()})
