"""DeepSeek: V3.1 writes JSON between control tokens, and later versions a markup called DSML."""

from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import TaggedArguments

DEEPSEEK_V3_1 = ToolFormat(
    name="deepseek-v3.1",
    calls_open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    name_close="<｜tool▁sep｜>",
    call_close="<｜tool▁call▁end｜>",
    calls_close="<｜tool▁calls▁end｜>",
)


def _dsml(name: str, block: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        calls_open=f"<｜DSML｜{block}>\n",
        call_open='<｜DSML｜invoke name="',
        name_close='">\n',
        arguments=TaggedArguments(
            key_open='<｜DSML｜parameter name="',
            key_close='" string="true">',
            json_key_close='" string="false">',
            value_close="</｜DSML｜parameter>\n",
            end="</｜DSML｜invoke>\n",
        ),
        calls_close=f"</｜DSML｜{block}>",
    )


DEEPSEEK_V3_2 = _dsml("deepseek-v3.2", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek-v4", "tool_calls")
