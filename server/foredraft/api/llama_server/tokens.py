"""The routes that need a model's vocabulary and none of its weights."""

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from foredraft.api.http.sse import json_response
from foredraft.api.openai.chat_request import ChatCompletionRequest
from foredraft.api.serving import chat, limits
from foredraft.api.serving.engine_client import EngineClient, check_tokens
from foredraft.api.serving.fields import Items, Json, ModelFields
from foredraft.api.serving.raw_prompts import RawTokenizer, starts_with_text

router = APIRouter(tags=["llama-server"])

# No context bounds the text that is only tokenized. This is some half a million tokens.
MAX_CHARACTERS = 2 << 20


class TokenizeRequest(ModelFields):
    content: str | Items[StrictInt | str] = ""
    add_special: bool = Field(False, description="Adds what the model puts around a text.")
    parse_special: bool = Field(True, description="Text may spell control tokens.")
    with_pieces: bool = False


class DetokenizeRequest(ModelFields):
    tokens: Items[StrictInt] = Field(default_factory=list)


@router.post("/tokenize")
async def tokenize(request: Request, body: TokenizeRequest) -> Response:
    items = [body.content] if isinstance(body.content, str) else body.content
    length = sum(len(item) for item in items if isinstance(item, str))
    limits.check(length, MAX_CHARACTERS, "characters", "content")
    client = await EngineClient.open(request, body.model)
    return await client.run(_tokenized, client, body)


@router.post("/detokenize")
async def detokenize(request: Request, body: DetokenizeRequest) -> Json:
    client = await EngineClient.open(request, body.model)
    await client.run(check_tokens, body.tokens, client.model, "tokens")
    return {"content": await client.run(client.model.vocabulary.decode, body.tokens)}


@router.post("/apply-template")
async def apply_template(request: Request, body: ChatCompletionRequest) -> Json:
    """The prompt that a chat completion would have, without the model's start token."""
    return {"prompt": await chat.prompt_text(request, body.model, body.conversation())}


@router.post("/v1/chat/completions/input_tokens")
async def count_chat_tokens(request: Request, body: ChatCompletionRequest) -> Json:
    tokens = await chat.prompt_tokens(request, body.model, body.conversation())
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}


def _tokenized(client: EngineClient, body: TokenizeRequest) -> Response:
    vocabulary = client.model.vocabulary
    (tokens,) = RawTokenizer(client).encode(
        [body.content], "content", special=body.parse_special, fit=False
    )
    if body.add_special and starts_with_text(body.content):
        tokens = [*vocabulary.opening, *tokens, *vocabulary.closing]
    if not body.with_pieces:
        return json_response({"tokens": tokens})
    # One object for each token of the vocabulary, however long the text.
    pieces = {each: {"id": each, "piece": _piece(vocabulary.pieces[each])} for each in {*tokens}}
    return json_response({"tokens": map(pieces.get, tokens)})


def _piece(piece: bytes) -> str | list[int]:
    """A part of a character is given as its bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
