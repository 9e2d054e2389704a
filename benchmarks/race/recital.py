"""Prompts for a random-weight model whose MTP head has a built-in acceptance.

Such a model recites a long circle of words, from its prompt's last word on.
"""

import re
import sysconfig
from functools import cache
from pathlib import Path

# The circle holds the vocabulary's first words.
_WORDS = 6000


@cache
def _source_code(vocabulary):
    files = ("statistics.py", "argparse.py", "typing.py", "inspect.py")
    text = "".join(Path(sysconfig.get_path("stdlib"), name).read_text("utf-8") for name in files)
    return vocabulary.encode(text)


@cache
def _words(vocabulary):
    pieces = enumerate(vocabulary.pieces)
    return [token for token, piece in pieces if re.fullmatch(rb" [a-z]{3,}", piece)][:_WORDS]


def recital_prompt(vocabulary, context, number):
    """The same `context` tokens of source code, and then a word that is this number's own."""
    return [*_source_code(vocabulary)[:context], _words(vocabulary)[number * 61 % _WORDS]]
