"""LFM2 and LFM2.5. The templates of some list the tools but write no call."""

from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import PythonArguments

LFM2 = ToolFormat(
    name="lfm2",
    calls_open="<|tool_call_start|>[",
    arguments=PythonArguments(),
    separator=", ",
    calls_close="]<|tool_call_end|>",
    result="",
    result_markers=("<|tool_response_start|>",),
    signature='"List of tools: ',
)
