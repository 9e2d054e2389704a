"""Says which key is wrong and how to mend it, for recipes and for requests."""

import difflib
import json
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)


class FieldError(Exception):
    """`key` is a dotted path. The caller adds the file, or makes it the request's `param`."""

    def __init__(self, key: str, problem: str) -> None:
        self.key = printable(key)
        self.problem = printable(problem)
        super().__init__(f"{self.key}: {self.problem}" if key else self.problem)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."


def nearest(word: str, known: Collection[str], cutoff: float = 0.0) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, 1, cutoff)
    return by_lower_case[close[0]] if close else None


def dotted(section: str, key: object) -> str:
    return f"{section}.{key}" if section else str(key)


def section_of(value: object, where: str, known: Collection[str]) -> dict[str, Any]:
    """A copy of an object that may hold only the `known` keys."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise FieldError(where, f"is {shown(value)}, but should be an object: {{...}}.")
    for key in value:
        if key not in known:
            raise UnknownFieldError(where, str(key), known)
    return dict(value)


class UnknownFieldError(FieldError):
    def __init__(self, section: str, name: str, known: Collection[str]) -> None:
        problem = f'unknown key. The nearest known one is "{nearest(name, known)}".'
        super().__init__(dotted(section, name[:100]), problem)
        self.name = name


def text_of(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise FieldError(where, f"is {shown(value)}, but should be text in double quotes.")
    return value.strip()


def choice_of(value: object, where: str, choices: Collection[str]) -> str:
    """Forgives letter case, blanks, and a hyphen in place of an underscore or the reverse."""
    if not isinstance(value, str):
        raise FieldError(where, f"is {shown(value)}, but should be one of {', '.join(choices)}.")
    for choice in choices:
        if choice.replace("_", "-") == value.strip().lower().replace("_", "-"):
            return choice
    close = nearest(value, choices, 0.6)
    hint = f' Did you mean "{close}"?' if close else ""
    raise FieldError(where, f"{shown(value)} is not one of {', '.join(choices)}.{hint}")


def validated(model: type[Model], values: Mapping[str, Any], where: str) -> Model:
    """A null value stands for the default."""
    try:
        return model.model_validate({key: v for key, v in values.items() if v is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        key = where
        for part in fault["loc"]:
            key = dotted(key, part)
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not fault["loc"]:
            raise FieldError(key, f"{reason}.") from None
        if fault["type"] == "missing":
            raise FieldError(key, "is missing. Add it.") from None
        reason = reason.replace("a valid tuple", "a list").replace("Tuple", "it")
        raise FieldError(key, f"is {shown(fault['input'])}, but {reason}.") from None
