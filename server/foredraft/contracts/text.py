"""The text of a user's file."""

import json


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. Raises ValueError with the end of a sentence."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(undecodable(error)) from None
    if "\0" in text:
        raise ValueError("is not text: it holds NUL bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def undecodable(error: UnicodeDecodeError) -> str:
    line = error.object.count(b"\n", 0, error.start) + 1
    byte = error.object[error.start]
    return (
        f"is not {error.encoding.upper()} text: line {line} holds the byte 0x{byte:02X}. "
        "Save it as UTF-8."
    )
