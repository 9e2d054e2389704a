"""Prompts for a random-weight model whose MTP head has a built-in acceptance.

Such a model recites a long circle of words, from its prompt's last word on.
"""

import re
import sysconfig
import time
from functools import cache
from pathlib import Path

from foredraft.contracts.errors import BenchError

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


def recite(server, prompt, tokens, fields):
    """A race's result. A chat template would end the prompt in no word of the circle."""
    body = {"model": server.first_model(), "prompt": prompt, "max_tokens": tokens}
    body |= {"temperature": 0, "use_history": False, "stream_options": {"include_usage": True}}
    text, arrivals, last, sent = "", [], {}, time.perf_counter()
    for event in server.events("/completions", body | fields):
        last |= {name: value for name, value in event.items() if value}
        if piece := "".join(choice.get("text") or "" for choice in event.get("choices") or ()):
            text += piece
            # Each word is one token.
            arrivals.append((time.perf_counter(), len(text.split())))
    if len(arrivals) < 2:
        raise BenchError(f"Its answer, {text!r}, came in fewer than two pieces.")
    (began, first), (ended, words) = arrivals[0], arrivals[-1]
    speeds = {"prefill": len(prompt) / (began - sent), "decode": (words - first) / (ended - began)}
    result = {"speeds": speeds}
    if (own := last.get("speculation")) and own["drafts"]:
        result["draft_ms"] = own["overhead_ms_by_phase"]["draft"] / own["drafts"]
        result["tokens_a_step"] = own["acceptance_length"]
    return result | {"prompt_tokens": last["usage"]["prompt_tokens"], "text": text}
