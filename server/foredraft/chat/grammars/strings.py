"""What a schema asks of a string, as Lark terminals, for formats that do not write JSON."""

import re

from foredraft.chat.schema import Schema, listed
from foredraft.chat.schema.relaxation import UnheldError

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_CLOCK = r"T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P([0-9]+W|{_CLOCK}|([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
    rf"({_CLOCK})?)",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|"
    rf"({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}


def string_limits(schema: Schema) -> list[str]:
    """Regular expressions that the whole string must match, each between its slashes."""
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if not (isinstance(least, int) and (isinstance(most, int) or "maxLength" not in schema)):
            raise UnheldError("minLength and maxLength must be whole numbers")
        limits.append(f"(?s:.{{{least},{most}}})")
    for part in (schema, *listed(schema, "allOf")):
        if "pattern" in part:
            limits.append(_whole_match(str(part["pattern"])))
        if "format" in part:
            limits.append(slashed(_FORMATS[part["format"]]))
    return [f"/{limit}/" for limit in limits]


def without(text: str) -> str:
    return f"~/(?s:.*){slashed(re.escape(text))}(?s:.*)/"


def slashed(pattern: str) -> str:
    """Escapes the slashes and line breaks that would end a Lark regular expression."""
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\\": r"\\"}
    return re.sub(r"(?s)\\.|[/\n\\]", lambda match: escapes.get(match[0], match[0]), pattern)


def unanchored(pattern: str) -> str:
    """A terminal matches the whole text anyway, and llguidance refuses anchors."""
    is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    return (pattern[:-1] if is_anchored else pattern).removeprefix("^")


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere unless anchored."""
    body = unanchored(pattern)
    start = "" if pattern.startswith("^") else "(?s:.*)"
    end = "(?s:.*)" if body == pattern.removeprefix("^") else ""
    return f"{start}(?:{slashed(body)}){end}"
