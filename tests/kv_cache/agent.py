"""Conversations in tokens, rendered as by a template that drops earlier turns' reasoning."""

from dataclasses import replace
from itertools import accumulate, count
from unittest.mock import patch

from foredraft.loading import engine as loading
from tests.support.scripted_model import generate
from tests.support.tiny_engines import OFF, load_tiny, tiny_request
from tests.support.tiny_models import tiny_prompt

_seeds = count(100)
OPENING = tiny_prompt(4, seed=99)


def text(length):
    return tiny_prompt(length, seed=next(_seeds))


def load_with_disk(path, folder, *arguments, **options):
    load = loading.load_engine
    with patch.object(loading, "load_engine", lambda s: load(replace(s, cache_folder=folder))):
        return load_tiny(path, *arguments, **options)


class Agent:
    def __init__(self, system=200):
        # (role, reasoning, content)
        self.messages = [("system", (), text(system))]

    def user(self):
        self.messages.append(("user", (), text(40)))

    def tool_call(self):
        self.messages += [("assistant", text(30), text(20)), ("tool", (), text(90))]

    def request(self, **fields):
        last = max(n for n, (role, *_) in enumerate(self.messages) if role == "user")
        parts = [
            (*OPENING * (role == "assistant"), *reasoning * (n > last), *content)
            for n, (role, reasoning, content) in enumerate(self.messages)
        ]
        ends = tuple(accumulate(map(len, parts)))
        defaults = {"cache_prompt": True, "max_tokens": 6, "speculation": OFF}
        prompt = (*(token for part in parts for token in part), *OPENING)
        return tiny_request(prompt, boundaries=ends, last_user_end=ends[last], **defaults | fields)

    def turn(self, engine, calls=5):
        """A user's message and the tool calls after it. Returns the requests and outcomes."""
        self.user()
        sent = []
        for call in range(calls + 1):
            if call:
                self.tool_call()
            request = self.request()
            sent.append((request, generate(engine, request)))
        self.messages.append(("assistant", text(30), text(30)))
        return sent
