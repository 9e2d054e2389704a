"""The prompts: the bundled workloads, and JSON Lines files."""

import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Protocol, TypeVar

from foredraft.bench.files import read_json_lines
from foredraft.contracts.errors import BenchError

BUNDLED = ("edits", "tool-calls", "grounded", "new-code", "prose")
_TEXT_KEYS = ("prompt", "question", "turns")


@dataclass(frozen=True)
class Prompt:
    workload: str
    name: str
    messages: tuple[dict[str, Any], ...]


# As long as a real prompt, so that a server's large buffers are touched before the clock runs.
_TABLE = "".join(f"{number} squared is {number**2}.\n" for number in range(1, 25))
WARM_UP = Prompt("warm-up", "warm-up", ({"role": "user", "content": f"{_TABLE}Go on."},))


class _InWorkload(Protocol):
    @property
    def workload(self) -> str: ...


_Item = TypeVar("_Item", bound=_InWorkload)


def load_prompts(paths: Sequence[Path] = ()) -> list[Prompt]:
    """From the files, or else the bundled ones."""
    if paths:
        return [prompt for path in dict.fromkeys(paths) for prompt in _from_file(path)]
    return [prompt for workload in BUNDLED for prompt in _bundled(workload)]


def select(prompts: Sequence[_Item], workloads: Sequence[str], limit: int | None) -> list[_Item]:
    """The first `limit` of each named workload. No names means every workload."""
    known = {_folded(prompt.workload): prompt.workload for prompt in prompts}
    wanted = [name for names in workloads for name in names.split(",")]
    for name in wanted:
        if _folded(name) not in known:
            raise BenchError(f"No workload is named {name!r}. Known: {', '.join(known.values())}.")
    chosen = set(map(_folded, wanted or known))
    seen: Counter[str] = Counter()
    kept = []
    for prompt in prompts:
        seen[prompt.workload] += 1
        if _folded(prompt.workload) in chosen and (limit is None or seen[prompt.workload] <= limit):
            kept.append(prompt)
    return kept


def _folded(name: str) -> str:
    return name.strip().lower().replace("_", "-").replace(" ", "-")


def _bundled(workload: str) -> list[Prompt]:
    document = tomllib.loads((files(__package__) / f"prompts/{workload}.toml").read_text("utf-8"))
    system = {"role": "system", "content": document["system"]}
    return [
        Prompt(
            workload, entry["name"], (system, {"role": "user", "content": entry["user"].strip()})
        )
        for entry in document["prompts"]
    ]


def _from_file(path: Path) -> list[Prompt]:
    prompts = []
    for number, line in read_json_lines(path):
        record = line if isinstance(line, dict) else {"prompt": line}
        messages = _messages(record)
        if not messages:
            raise BenchError(
                f"{path}, line {number}, holds no prompt. It needs `messages` (a list of chat "
                "messages), `prompt` or `question` (a text), or `turns` (a list of texts)."
            )
        workload = record.get("workload") or record.get("category") or path.stem
        prompts.append(Prompt(str(workload), f"{path}:{number}", messages))
    if not prompts:
        raise BenchError(f"{path} holds no prompts.")
    return prompts


def _messages(record: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    messages = record.get("messages")
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        return tuple(messages)
    text = next((record[key] for key in _TEXT_KEYS if key in record), None)
    if isinstance(text, list) and text:
        # A later turn would follow each server's own answer, so the prompts would differ.
        text = text[0]
    return ({"role": "user", "content": text},) if isinstance(text, str) and text else ()
