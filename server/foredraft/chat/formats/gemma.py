"""Gemma 4."""

from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import QuotedArguments

GEMMA_4 = ToolFormat(
    name="gemma-4",
    call_open="<|tool_call>call:",
    arguments=QuotedArguments('<|"|>'),
    call_close="<tool_call|>",
    # The template would put the text after the results, and end the model's turn there.
    text_joins_reasoning=True,
)
