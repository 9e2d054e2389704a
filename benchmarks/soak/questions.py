"""The generated models, and a request of every kind for them."""

import base64
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from gguf import GGUFWriter

from benchmarks.soak.client import Ending, Json
from tests.support import tiny_models
from tests.support.server import write_recipe
from tests.support.tiny_bert import write_tiny_bert
from tests.support.tiny_projector import picture, write_tiny_projector
from tests.support.tiny_vocabulary import SIZE, WORDS, write_vocabulary

# The first also reads images and fills in the middle. The last is loaded only for a swap.
MAIN, HYBRID, SPARE = CHAT_MODELS = ("llama", "qwen35", "gemma3")
CONTEXT = 1024
ANSWER_TOKENS = 8
CHAT = "/v1/chat/completions"

_GRAMMAR = 'root ::= (" ba" | " be" | " ko")+'
_SCHEMA = {"type": "array", "items": {"enum": ["ba", "be"]}, "maxItems": 3}


def write_models(home: Path, context: int = CONTEXT) -> None:
    def with_infill(writer: GGUFWriter, size: int) -> None:
        write_vocabulary(writer, size)
        for offset, part in enumerate(("pre", "suf", "mid"), 1):
            writer.add_uint32(f"tokenizer.ggml.fim_{part}_token_id", SIZE - offset)

    recipes, options = home / "recipes", {"ctx_size": context, "batch_invariant": True}
    with mock.patch.object(tiny_models, "write_vocabulary", with_infill):
        files = {name: str(tiny_models.write_tiny_model(home, name)) for name in CHAT_MODELS}
    projector = {"mmproj": str(write_tiny_projector(home))}
    for name, file in files.items():
        checkpoints = {"main": file} | (projector if name == MAIN else {})
        write_recipe(recipes, name, file, options=options, checkpoints=checkpoints)
    for name in ("embedder", "reranker"):
        file = write_tiny_bert(home / f"{name}.gguf", reranks=name == "reranker")
        write_recipe(recipes, name, file, options={"ctx_size": None})


@dataclass(frozen=True)
class Question:
    kind: str
    path: str
    # None for a GET.
    body: Json | None
    # What must be the same each time. None: the generated text, which can also be streamed.
    content: Callable[[Any], object] | None = None

    def answer(self, ending: Ending) -> object:
        return ending.text if self.content is None else self.content(ending.last)


def same(answer: object, expected: object) -> bool:
    """Vectors and scores are not batch-invariant."""
    if isinstance(expected, np.ndarray):
        return np.shape(answer) == expected.shape and np.allclose(answer, expected, atol=0.02)
    return answer == expected


def words(chance: random.Random, count: int) -> str:
    return "".join(f" {word}" for word in chance.choices(WORDS, k=count))


def generating(model: str, chance: random.Random) -> Iterator[Question]:
    text = words(chance, chance.randrange(4, 16))
    messages = [{"role": "user", "content": text}]
    fixed = {"model": model, "temperature": 0}
    openai = fixed | {"max_tokens": ANSWER_TOKENS}
    chat, raw = openai | {"messages": messages}, openai | {"prompt": text}
    native = fixed | {"n_predict": ANSWER_TOKENS}
    ollama = {"model": model, "options": {"temperature": 0, "num_predict": ANSWER_TOKENS}}
    responses = fixed | {"input": text, "max_output_tokens": ANSWER_TOKENS}
    schema = {"type": "json_schema", "json_schema": {"name": "words", "schema": _SCHEMA}}
    yield Question("chat", CHAT, chat)
    yield Question("chat, sampled", "/chat/completions", chat | {"temperature": 1, "seed": 7})
    yield Question("chat, Lemonade's path", f"/api{CHAT}", chat)
    yield Question("completion", "/v1/completions", raw)
    yield Question("prompt logprobs", "/v1/completions", raw | {"echo": True, "logprobs": 1})
    yield Question("responses", "/v1/responses", responses | {"store": False})
    yield Question("messages", "/v1/messages", chat)
    yield Question("grammar", "/v1/completions", raw | {"grammar": _GRAMMAR})
    yield Question("JSON schema", CHAT, chat | {"response_format": schema})
    yield Question("/completion", "/completion", native | {"prompt": text, "return_progress": True})
    yield Question("/api/chat", "/api/chat", ollama | {"messages": messages})
    yield Question("/api/generate", "/api/generate", ollama | {"prompt": text})
    if model == MAIN:
        around = {"input_prefix": text, "input_suffix": words(chance, 3)}
        yield Question("/infill", "/infill", native | around)
        data = base64.b64encode(picture(chance.randrange(1000))).decode()
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        shown = [{"role": "user", "content": [image, {"type": "text", "text": text}]}]
        yield Question("image", CHAT, chat | {"messages": shown})


def others(chance: random.Random) -> Iterator[Question]:
    def vectors(reply: Json) -> object:
        return np.array(reply.get("embeddings") or [each["embedding"] for each in reply["data"]])

    def scores(reply: Json) -> object:
        return np.array(sorted((r["index"], r["relevance_score"]) for r in reply["results"]))

    text, texts = words(chance, 6), [words(chance, 5) for _ in range(3)]
    embed = {"model": "embedder", "input": texts}
    rerank = {"model": "reranker", "query": text, "documents": texts}
    yield Question("/v1/embeddings", "/v1/embeddings", embed, vectors)
    yield Question("/api/embed", "/api/embed", embed, vectors)
    yield Question("/v1/rerank", "/v1/rerank", rerank, scores)
    for path, fields in {
        "/tokenize": {"content": text},
        "/detokenize": {"tokens": chance.sample(range(32, 127), 5)},
        "/v1/responses/input_tokens": {"input": text},
        "/apply-template": {"messages": [{"role": "user", "content": text}]},
    }.items():
        yield Question(path, path, {"model": MAIN, **fields}, lambda reply: reply)


def listings() -> Iterator[Question]:
    """Their content moves with what is loaded."""
    paths = (
        "/props",
        "/api/tags",
        "/api/ps",
        "/api/version",
        "/v1/models",
        "/v1/stats",
        "/metrics",
    )
    yield from (Question("listing", path, None, lambda _: None) for path in paths)
    yield Question("listing", "/api/show", {"model": MAIN}, lambda _: None)


def questions(rounds: int) -> list[Question]:
    chance, made = random.Random(0), list(listings())
    for _ in range(rounds):
        made += [*generating(MAIN, chance), *generating(HYBRID, chance), *others(chance)]
    return made
