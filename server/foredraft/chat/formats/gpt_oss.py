"""gpt-oss, whose format is called Harmony. `<|call|>` is an end token, so a reply has one call."""

from foredraft.chat.formats.spec import Channels, Layout, Reasoning, ToolFormat
from foredraft.chat.formats.syntax import JsonArguments

GPT_OSS = ToolFormat(
    name="gpt-oss",
    call_open="<|channel|>commentary to=functions.",
    name_close=" <|constrain|>json<|message|>",
    arguments=JsonArguments(",", ":"),
    parallel=False,
    stop=("<|call|>", "<|return|>"),
    layout=Layout(
        restart="<|start|>assistant",
        text_opens=("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
        text_closes=("<|end|>",),
    ),
    channels=Channels(
        header_close="<|message|>",
        reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|>"),
        recipient=r"(?:to=+(?:functions\.)?|functions\.)([^\s<]+)",
        reasoning_channel="<|channel|>analysis",
        call_openings=("<|channel|>commentary to=", "<|start|>assistant"),
    ),
    text_joins_reasoning=True,
    # The template names the tool before the channel; the model does it either way.
    signature="<|start|>assistant to=functions.",
)
