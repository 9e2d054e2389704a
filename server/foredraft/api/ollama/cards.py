"""What Ollama's listings say of a model, from as little of its GGUF as they can read."""

import hashlib
import mmap
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gguf import GGUFValueType, LlamaFileType

from foredraft.api.ollama.writer import timestamp
from foredraft.api.serving.fields import Json
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.contracts.gguf_header import parts, read_header
from foredraft.contracts.model import ModelSpec

_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
# The largest vocabularies take half of this.
_METADATA_BYTES = 32 << 20
# Probing a template takes a process and a second, so a listing goes by its text.
_REASONS = re.compile(
    r"(?i)[<\[][|/\w:]*think|_thinking|<\|(channel|inner_prefix)|reasoning( steps|_content)"
)


@dataclass(frozen=True)
class _Listed:
    architecture: str
    size_label: str
    quantization: str
    reasons: bool


def capabilities(spec: ModelSpec, *, reasons: bool, inserts: bool = False) -> list[str]:
    if (task := spec.recipe.recipe_options.task or "generate") != "generate":
        return ["embedding" if task == "embed" else "reranking"]
    optional = {"vision": spec.mmproj_path, "insert": inserts, "thinking": reasons}
    return ["completion", "tools", *(name for name, has in optional.items() if has)]


def card(spec: ModelSpec, *, counts_weights: bool = True) -> Json:
    """Counting, for a file that does not state its size, reads the whole header."""
    path, template = spec.main_path, spec.recipe.recipe_options.chat_template
    size = sum(Path(part).stat().st_size for part in parts(str(path)))
    modified = path.stat().st_mtime
    listed = _read(path, (size, modified))
    label = listed.size_label
    if not label and counts_weights:
        count = facts_of(path).parameters
        label = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    reasons = bool(_REASONS.search(template)) if template else listed.reasons
    return {
        "modified_at": timestamp(modified),
        "size": size,
        # It changes with the file, at no cost of reading gigabytes.
        "digest": hashlib.sha256(repr((str(path), size, modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": listed.architecture,
            "families": [listed.architecture],
            "parameter_size": label,
            "quantization_level": listed.quantization,
        },
        "capabilities": capabilities(spec, reasons=reasons),
    }


@lru_cache(8192)
def _read(path: Path, _version: tuple[int, float]) -> _Listed:
    header = read_header(path, brief=True)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def find(key: bytes, kind: GGUFValueType, length: int) -> bytes:
            """These keys follow the vocabulary, which is far quicker to search than to parse."""
            head = struct.pack("<Q", len(key)) + key + struct.pack("<I", kind)
            at = data.find(head, 0, _METADATA_BYTES)
            return data[at + len(head) : at + len(head) + length] if at >= 0 else b""

        file_type = find(b"general.file_type", GGUFValueType.UINT32, 4)
        text = find(b"tokenizer.chat_template", GGUFValueType.STRING, 1 << 17)
    template = text[8:][: int.from_bytes(text[:8], "little")].decode(errors="replace")
    return _Listed(
        header.architecture,
        str(header.metadata.get("general.size_label", "")),
        _FILE_TYPES.get(int.from_bytes(file_type, "little"), "") if file_type else "",
        bool(_REASONS.search(template)),
    )
