"""The pieces that a template's markup is made of."""

import re

# Places in markup for what differs from call to call. They are Unicode noncharacters.
NAME, ID, INDEX, KEY, TYPE = SLOTS = "\ufde0\ufde1\ufde2\ufde3\ufde4"
SLOT = re.compile(f"([{SLOTS}])")

_TAG = r"(?:<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\])"
TAG = re.compile(_TAG)
# A tag, or two around a word, as in Kimi's `<|close|>think<|sep|>`.
MARKER = re.compile(rf"{_TAG}(?:\w+{_TAG})?")
# What follows a tag that a sentence only names.
MENTION = re.compile(r"""[`'".,;)]| [A-Za-z]""")


def fill(markup: str, values: dict[str, str]) -> str:
    return SLOT.sub(lambda slot: values.get(slot[0], slot[0]), markup)


def squeezed(text: str) -> str:
    return "".join(text.split())
