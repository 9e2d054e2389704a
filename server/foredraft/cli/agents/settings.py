"""What an agent must be told about a server, and the ways to tell it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

# A large prompt on a CPU can take far longer than the few minutes that agents allow.
TIMEOUT_SECONDS = 3600
_MOST_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True)
class Endpoint:
    # Without `/v1`.
    root: str
    api_key: str = field(repr=False)
    model: str
    context_size: int

    @property
    def api(self) -> str:
        return f"{self.root}/v1"

    @property
    def output_tokens(self) -> int:
        """Agents set this much aside for an answer, so it has to leave most to the history."""
        return min(_MOST_OUTPUT_TOKENS, self.context_size // 4)


@dataclass(frozen=True)
class SettingsFile:
    """An argument that stands for the path of a temporary file."""

    name: str
    text: str


@dataclass(frozen=True)
class Settings:
    """They last for one run. The key stays out of `arguments`, which every user can read."""

    environment: Mapping[str, str]
    arguments: tuple[str | SettingsFile, ...] = ()


@dataclass(frozen=True)
class Agent:
    program: str
    install: str
    settings: Callable[[Endpoint], Settings]
    # The tokens of its first prompt, and those that it keeps free besides the room for its answer.
    prompt_tokens: int
    reserved_tokens: int = 0
    # With less, it compacts its history after a few files.
    least_context: int = 32_768

    def context_warning(self, endpoint: Endpoint) -> str | None:
        size = endpoint.context_size
        if size >= self.least_context:
            return None
        room = size - endpoint.output_tokens - self.reserved_tokens - self.prompt_tokens
        if size <= self.prompt_tokens:
            outcome = "its first prompt will not fit"
        elif room <= 0:
            outcome = "it will compact its history at every turn"
        else:
            outcome = f"its history will be full after about {room} tokens of work"
        return (
            f"{endpoint.model} has a context of {size} tokens, and {self.program} needs about "
            f"{self.least_context}, so {outcome}. Raise ctx_size in the recipe, or pick another "
            "--model from `foredraft list`."
        )
