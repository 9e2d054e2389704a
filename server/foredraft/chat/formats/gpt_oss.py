"""gpt-oss, whose format is called Harmony. `<|call|>` is an end token, so a reply has one call."""

from foredraft.chat.formats.spec import Channels, JsonArguments, Reasoning, ToolFormat

GPT_OSS = ToolFormat(
    name="gpt-oss",
    call_open="<|channel|>commentary to=functions.",
    name_close=" <|constrain|>json<|message|>",
    arguments=JsonArguments(",", ":"),
    parallel=False,
    stop=("<|call|>", "<|return|>"),
    channels=Channels(
        header_close="<|message|>",
        reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|>"),
        restart="<|start|>assistant",
        answer_open="<|channel|>final<|message|>",
        recipient=r"to=(?:functions\.)?([^\s<]+)",
        reasoning_channel="<|channel|>analysis",
    ),
    text_joins_reasoning=True,
    # The template names the tool before the channel; the model does it either way.
    signature="<|start|>assistant to=functions.",
)
