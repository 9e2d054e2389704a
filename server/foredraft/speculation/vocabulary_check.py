"""Checks that a draft model's token ids mean what the target's do. llama.cpp does not."""

import re

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.vocabulary import Vocabulary

# How converters name the rows that only round a vocabulary up.
_PADDING = re.compile(rb"|\[PAD\d+\]|<unused_?\d+>|<dummy_?\d+>")


def check_same_vocabulary(target: Vocabulary, draft: Vocabulary, draft_name: str) -> None:
    ours, theirs = target.pieces, draft.pieces
    control = {*target.control_tokens.values(), *draft.control_tokens.values()}
    for token in range(max(len(ours), len(theirs))):
        own = ours[token] if token < len(ours) else None
        other = theirs[token] if token < len(theirs) else None
        if own == other or any(p is not None and _PADDING.fullmatch(p) for p in (own, other)):
            continue
        if (own is None or other is None) and token in control:
            continue
        raise ModelLoadError(
            f"The draft model {draft_name} does not share the target's vocabulary: token {token} "
            f"is {_shown(own)} in the target and {_shown(other)} in the draft. Choose a draft "
            "from the same model family."
        )


def _shown(piece: bytes | None) -> str:
    return "missing" if piece is None else repr(piece.decode(errors="backslashreplace"))
