"""The one place where errors become HTTP, in the shape of the dialect that was spoken."""

import errno
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response

from foredraft.contracts import errors

_log = logging.getLogger("foredraft.api")


@dataclass(frozen=True)
class Fault:
    status: int
    code: str
    message: str
    error: Exception
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorBody(BaseModel):
    error: ErrorDetail


# For the OpenAPI document, in place of FastAPI's own 422.
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request is at fault."},
    "5XX": {"model": ErrorBody, "description": "The server or the model is at fault."},
}

# A subclass comes before its base.
_STATUSES: tuple[tuple[type[errors.ForedraftError], int, str], ...] = (
    (errors.ContextOverflowError, 400, "context_length_exceeded"),
    (errors.InvalidRequestError, 400, "invalid_request"),
    (errors.RecipeError, 400, "invalid_recipe"),
    (errors.AuthenticationError, 401, "invalid_api_key"),
    (errors.ForbiddenError, 403, "forbidden"),
    (errors.NotDownloadedError, 404, "model_not_downloaded"),
    (errors.UnknownModelError, 404, "model_not_found"),
    (errors.DownloadCancelledError, 409, "download_cancelled"),
    (errors.BodyTooLargeError, 413, "request_too_large"),
    (errors.ModelLoadError, 422, "model_load_failed"),
    (errors.RequestCancelledError, 499, "cancelled"),
    (errors.DownloadError, 502, "download_failed"),
    (errors.ModelFailedError, 503, "model_failed"),
    (errors.ModelFileChangedError, 503, "model_failed"),
    (errors.OverloadedError, 503, "overloaded"),
    (errors.ForedraftError, 500, "server_error"),
)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_HTTP_CODES = {404: "not_found", 405: "method_not_allowed", 408: "request_timeout"}


def fault_of(error: Exception) -> Fault:
    if isinstance(error, RequestValidationError):
        error = _invalid_request(error.errors())
    if getattr(error.__cause__ or error, "errno", None) in (errno.EMFILE, errno.ENFILE):
        # It will pass, and neither the request nor the file is at fault.
        error = errors.OverloadedError(str(error))
    for kind, status, code in _STATUSES:
        if isinstance(error, kind):
            param = getattr(error, "param", None)
            return Fault(status, code, str(error), error, param, _HEADERS.get(status, {}))
    if isinstance(error, HTTPException):
        code = _HTTP_CODES.get(error.status_code, "invalid_request")
        return Fault(error.status_code, code, str(error.detail), error, None, error.headers or {})
    _log.error("Unexpected error", exc_info=error)
    return Fault(500, "server_error", "The server met an unexpected error; see its log.", error)


def _invalid_request(problems: Sequence[Mapping[str, Any]]) -> errors.InvalidRequestError:
    first = problems[0]
    if first["type"] == "json_invalid":
        where = f"{first['ctx']['error']} at character {first['loc'][-1]}"
        return errors.InvalidRequestError(f"The body is not valid JSON: {where}.")
    # A union fails once for each of its members, and the one that got furthest says the most.
    rivals = [problem for problem in problems if problem["loc"][:2] == first["loc"][:2]]
    problem = max(rivals, key=lambda rival: len(rival["loc"]))
    param = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in problem["loc"][1:]
        if not _names_a_type(step)
    ).lstrip(".")
    if not param:
        return errors.InvalidRequestError("The body must be a JSON object.")
    if problem["type"] == "missing":
        return errors.InvalidRequestError(f"'{param}' is required.", param)
    reason = problem["msg"].removeprefix("Value error, ")
    return errors.InvalidRequestError(f"Invalid '{param}': {reason}.", param)


def _names_a_type(step: str | int) -> bool:
    """pydantic puts the member of a union that it tried into the path."""
    if not isinstance(step, str):
        return False
    scalar = step.removeprefix("constrained-") in ("str", "int", "float", "bool")
    return scalar or "[" in step or step[:1].isupper()


def openai_error(fault: Fault) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error"}
    kind = kinds.get(
        fault.status, "server_error" if fault.status >= 500 else "invalid_request_error"
    )
    error: dict[str, Any] = {
        "message": fault.message,
        "type": kind,
        "param": fault.param,
        "code": fault.code,
    }
    if isinstance(fault.error, errors.ContextOverflowError):
        # As llama-server gives them.
        error |= {"n_prompt_tokens": fault.error.prompt_tokens, "n_ctx": fault.error.context_size}
    return {"error": error}


def ollama_error(fault: Fault) -> dict[str, Any]:
    return {"error": fault.message}


def anthropic_error(fault: Fault) -> dict[str, Any]:
    kinds = {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
    }
    kind = kinds.get(fault.status, "api_error" if fault.status >= 500 else "invalid_request_error")
    message = fault.message
    if isinstance(fault.error, errors.OverloadedError):
        kind = "overloaded_error"
    elif isinstance(fault.error, errors.ContextOverflowError):
        # Claude Code compacts its history only on these words.
        counts = f"{fault.error.prompt_tokens} tokens > {fault.error.context_size} maximum"
        message = f"prompt is too long: {counts}"
    return {"type": "error", "error": {"type": kind, "message": message}}


# By the start of the path. Every other path answers in OpenAI's shape.
_SHAPES: dict[str, Callable[[Fault], dict[str, Any]]] = {
    "/v1/messages": anthropic_error,
    "/api/": ollama_error,
}


def fault_response(fault: Fault, path: str) -> Response:
    shape = next((_SHAPES[start] for start in _SHAPES if path.startswith(start)), openai_error)
    return Response(json.dumps(shape(fault)), fault.status, fault.headers, "application/json")
