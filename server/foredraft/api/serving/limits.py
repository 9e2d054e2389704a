"""What one request may hold. Each limit is above what coding agents really send."""

from foredraft.contracts.errors import InvalidRequestError

JSON_DEPTH = 64
# Each parsed value costs some hundred bytes, however few it took in the body.
JSON_VALUES = 500_000
MESSAGES = 10_000
# A turn of the Responses dialect may be several items.
ITEMS = 2 * MESSAGES
TOOLS = 512
STOP_STRINGS = 256
STOP_LENGTH = 1024
CHOICES = 64
PROMPTS = 64
TOP_LOGPROBS = 20
LOGIT_BIASES = 4096
BAD_WORDS = 1024
# One grammar or JSON Schema, and all of a request's tools together.
SCHEMA_BYTES = 1 << 20
TOOLS_BYTES = 4 << 20
# All the stored responses of a server together.
STORED_RESPONSES = 10_000
STORED_BYTES = 64 << 20


def check(amount: int, limit: int, unit: str, param: str) -> None:
    if amount > limit:
        raise InvalidRequestError(f"'{param}' has {amount} {unit}; the limit is {limit}.", param)
