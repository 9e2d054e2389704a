"""Mistral: Devstral and Ministral, Small 3.2 with its call ids, and Nemo with its JSON list."""

from dataclasses import replace

from foredraft.chat.formats.markup import ID
from foredraft.chat.formats.spec import ToolFormat

MISTRAL = ToolFormat(name="mistral", call_open="[TOOL_CALLS]", name_close="[ARGS]")

MISTRAL_WITH_IDS = replace(MISTRAL, name="mistral-ids", name_close=f"[CALL_ID]{ID}[ARGS]")

MISTRAL_LIST = ToolFormat(
    name="mistral-list",
    calls_open="[TOOL_CALLS][",
    envelope="arguments",
    separator=", ",
    calls_close="]",
)
