"""GLM. Versions 4.5 and 4.6 put each tag on its own line; 4.7 does not."""

from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import TaggedArguments


def _glm(name: str, gap: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        call_open="<tool_call>",
        name_close=gap,
        arguments=TaggedArguments(
            key_open="<arg_key>",
            key_close=f"</arg_key>{gap}<arg_value>",
            value_close=f"</arg_value>{gap}",
            end="</tool_call>",
        ),
        separator=gap,
    )


GLM_4_5 = _glm("glm-4.5", "\n")
GLM_4_7 = _glm("glm-4.7", "")
