"""Llama 3.1 to 3.3: the whole reply is one JSON object."""

from foredraft.chat.formats.spec import ToolFormat

LLAMA_3 = ToolFormat(name="llama-3", envelope="parameters", parallel=False)
