"""vLLM's `/render` routes: a request's prompt as token ids, with no model run.

vllm-router's cache-aware policy matches prefixes on these. Without them it only balances load.
"""

from fastapi import APIRouter, Request, Response

from foredraft.api.http.sse import json_response
from foredraft.api.openai.chat_request import ChatCompletionRequest
from foredraft.api.openai.completions import CompletionRequest, tokenize_prompts
from foredraft.api.responses.request import ResponsesRequest
from foredraft.api.responses.routes import tokens_of
from foredraft.api.serving import chat
from foredraft.api.serving.engine_client import EngineClient
from foredraft.api.serving.raw_prompts import RawTokenizer

router = APIRouter(tags=["Routers"])


@router.post("/v1/chat/completions/render")
async def render_chat(request: Request, body: ChatCompletionRequest) -> Response:
    """`{"token_ids": [...]}`."""
    tokens = await chat.prompt_tokens(request, body.model, body.conversation())
    return json_response({"token_ids": tokens})


@router.post("/v1/responses/render")
async def render_response(request: Request, body: ResponsesRequest) -> Response:
    """`{"token_ids": [...]}`."""
    return json_response({"token_ids": await tokens_of(request, body)})


@router.post("/v1/completions/render")
async def render_completion(request: Request, body: CompletionRequest) -> Response:
    """A list with one `{"token_ids": [...]}` for each prompt."""
    client = await EngineClient.open(request, body.model)
    prompts = await client.run(tokenize_prompts, RawTokenizer(client), body)
    return json_response([{"token_ids": tokens} for tokens in prompts])
