"""Typed errors. They cross process boundaries, and the API maps them to HTTP in one place."""

from typing import Any


class ForedraftError(Exception):
    """A fault whose message is fit to show to the user."""


class RecipeError(ForedraftError):
    """A recipe cannot be used. The message names the file, the key and the fix."""


class DownloadError(ForedraftError):
    """A checkpoint could not be fetched or converted."""


class DownloadCancelledError(ForedraftError):
    """An admin paused or cancelled the download."""


class UnknownModelError(ForedraftError):
    """No recipe, file or checkpoint has this name."""


class NotDownloadedError(UnknownModelError):
    """The recipe is known, but its files are not on disk."""


class ModelLoadError(ForedraftError):
    """The model, its draft or its context could not be loaded."""


class ModelFailedError(ForedraftError):
    """The model failed, died or hung while it held the request."""


class ModelFileChangedError(ForedraftError):
    """Its argument is the file. It ends the model's process, which then saves nothing."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} was written over while the model was using it. Send the request "
            "again. To replace a model while it serves, rename the new file over the old one."
        )


class OverloadedError(ForedraftError):
    """The server cannot take the request now; the client may try again."""


class InvalidRequestError(ForedraftError):
    """The request is at fault. `param` is the offending field, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class BodyTooLargeError(ForedraftError):
    """The request's body is over the server's limit."""


class AuthenticationError(ForedraftError):
    """The API key is missing or wrong."""


class ForbiddenError(ForedraftError):
    """The request names a host, an origin or a path that the server does not allow."""


class RequestCancelledError(ForedraftError):
    """The client left before its answer was whole."""


class SettingsError(ForedraftError):
    """The server cannot start with these flags or variables."""


class BenchError(ForedraftError):
    """An option, a file or a server keeps the benchmark from going on."""


class TrainingError(ForedraftError):
    """The model, the prompts or the output file keep heads from being trained."""


class ContextOverflowError(ForedraftError):
    """The prompt leaves no room for an answer."""

    def __init__(self, prompt_tokens: int, context_size: int) -> None:
        super().__init__(
            f"This model's maximum context length is {context_size} tokens. However, the prompt "
            f"has {prompt_tokens} tokens, which leaves no room for an answer. Shorten the prompt, "
            "or raise ctx_size in the recipe."
        )
        self.prompt_tokens = prompt_tokens
        self.context_size = context_size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.prompt_tokens, self.context_size)
