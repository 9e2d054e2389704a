"""The conversations that a model is asked to continue: the bundled ones, or the user's."""

import itertools
import random
import tomllib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Formatter
from typing import Any, get_args

from foredraft.bench.workloads import Prompt, load_prompts
from foredraft.chat.conversation import Conversation, Message, Role
from foredraft.contracts.errors import TrainingError


def load_conversations(paths: Sequence[Path] = ()) -> list[Conversation]:
    """Distinct ones, shuffled. The files are JSON Lines, as the benchmark reads them."""
    if paths:
        chats = [tuple(_message(m, p) for m in p.messages) for p in load_prompts(paths)]
    else:
        chats = _bundled()
    chats = list(dict.fromkeys(chats))
    random.Random(0).shuffle(chats)
    return [Conversation(messages) for messages in chats]


def _message(message: Mapping[str, Any], prompt: Prompt) -> Message:
    role, content = message.get("role", ""), message.get("content")
    if role not in get_args(Role) or not isinstance(content, str):
        raise TrainingError(
            f"{prompt.name}: each message needs a `role` ({', '.join(get_args(Role))}) and a "
            "`content` that is a text."
        )
    return Message(role, content)


def _bundled() -> list[tuple[Message, ...]]:
    document = tomllib.loads((files(__package__) / "prompts.toml").read_text("utf-8"))
    systems = itertools.cycle(document["systems"])
    chats: list[tuple[Message, ...]] = []
    for template in document["templates"]:
        names = [name for _, name, _, _ in Formatter().parse(template) if name]
        for entries in itertools.product(*(document["lists"][name] for name in names)):
            user = Message("user", template.format_map(dict(zip(names, entries, strict=True))))
            system = next(systems)
            chats.append((Message("system", system), user) if system else (user,))
    return chats
