"""POST /v1/rerank, in Jina's and Cohere's shape or in that of Text Embeddings Inference."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from foredraft.api.http.sse import json_response
from foredraft.api.pooling.inputs import (
    MAX_INPUTS,
    PoolingFields,
    check_length,
    encode_inputs,
    open_pooling_model,
    pooling_request,
    run_inputs,
)
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import EngineClient
from foredraft.api.serving.fields import Items, TextPart
from foredraft.api.serving.raw_prompts import RawTokenizer
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.pooling import PoolingRequest
from foredraft.workers.open_model import OpenModel

router = APIRouter(tags=["Embeddings"])

_PLACEHOLDER = re.compile(r"(\{query\}|\{document\})")


class RerankRequest(PoolingFields):
    query: str
    documents: Items[str | TextPart] | None = None
    texts: Items[str] | None = Field(None, description="TEI's name. The answer has TEI's shape.")
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None
    return_text: bool | None = Field(None, description="TEI's `return_documents`.")
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Cuts documents to this length.")


@router.post("/v1/reranking", include_in_schema=False)
@router.post("/v1/rerank")
async def rerank(request: Request, body: RerankRequest) -> Response:
    """Best first. A score is the model's own output, usually a logit."""
    param = "documents" if body.texts is None else "texts"
    given = body.documents if body.texts is None else body.texts
    if not given:
        raise InvalidRequestError(f"'{param}' must hold at least one text.", param)
    limits.check(len(given), MAX_INPUTS, "documents", param)
    texts = [each if isinstance(each, str) else each.text for each in given]
    client = await open_pooling_model(request, body.model, "rerank")
    result = await run_inputs(client, await client.run(_pairs, client, body, texts, param))
    scores = result.vectors[:, 0].tolist()
    order = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)[: body.top_n]
    with_text = body.return_documents or body.return_text

    def tei() -> list[dict[str, Any]]:
        return [
            {"index": i, "score": scores[i]} | ({"text": texts[i]} if with_text else {})
            for i in order
        ]

    def jina() -> dict[str, Any]:
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"document": {"text": texts[i]}} if with_text else {})
            for i in order
        ]
        return {
            "model": client.model.name,
            "object": "list",
            "usage": result.usage,
            "results": results,
        }

    return json_response(jina() if body.texts is None else tei())


def _pairs(
    client: EngineClient, body: RerankRequest, texts: Sequence[str], param: str
) -> PoolingRequest:
    tokenizer, model = RawTokenizer(client), client.model
    size = tokenizer.context_size
    cut = body.cut_length(size)
    cuts = bool(cut or body.max_tokens_per_doc)
    (query,) = encode_inputs(tokenizer, [body.query], "query", False)
    pair_with = _layout(tokenizer, model, query)
    check_length(pair_with([0]), cut or size, "query")
    room = cut and cut - len(pair_with([]))
    pairs = []
    for index, tokens in enumerate(encode_inputs(tokenizer, texts, param, cuts)):
        pairs.append(pair_with(tokens[: body.max_tokens_per_doc][:room]))
        check_length(pairs[-1], size, f"{param}[{index}]")
    return pooling_request(client, pairs)


def _layout(
    tokenizer: RawTokenizer, model: OpenModel, query: list[int]
) -> Callable[[list[int]], list[int]]:
    """Puts a document beside the query: in the GGUF's `rerank` template, or as a pair of texts."""
    vocabulary = model.vocabulary
    template = vocabulary.metadata("tokenizer.chat_template.rerank")
    if template is None:
        before = [*vocabulary.opening, *query, *vocabulary.separator]
        return lambda document: [*before, *document, *vocabulary.closing]
    parts = _PLACEHOLDER.split(template)
    fixed = dict(zip(parts[::2], tokenizer.encode(parts[::2], "model", special=True), strict=True))

    def fill(document: list[int]) -> list[int]:
        tokens = fixed | {"{query}": query, "{document}": document}
        return [token for part in parts for token in tokens[part]]

    return fill
