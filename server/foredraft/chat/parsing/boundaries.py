"""Finds where a value between tags ends, when it holds markup or its own tags are damaged.

Nothing in such a value is escaped. Each place where it could end gives one reading of the rest of
the reply, and the reading that leaves the fewest tags unpaired wins. A repair costs less than an
unpaired tag, and more than a well-formed reading.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache

from foredraft.chat.formats.markup import KEY, NAME, SLOT, SLOTS, TAG, fill
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import TaggedArguments
from foredraft.chat.parsing.cursor import MalformedError, words

_SLIP, _UNPAIRED, _SWALLOWED_KEY = 1, 2, 4
# Each kind of tag: which pair it belongs to, and whether it opens that.
_KINDS = {"head": (0, True), "end": (0, False), "open": (1, True), "close": (1, False)}


def _loose(markup: str) -> str:
    """A pattern for the markup, with any white space between its pieces and a word in a slot."""
    pieces = [piece for word in words(markup) for piece in SLOT.split(word) if piece]
    return r"\s*".join(r"[\w.-]+" if each in SLOTS else re.escape(each) for each in pieces)


@lru_cache(maxsize=64)
def _tag_finder(form: ToolFormat, tags: TaggedArguments) -> re.Pattern[str]:
    outer, _, inner = form.call_open.rpartition("\n")
    head = f"(?:{_loose(outer)}\\s*)?{_loose(inner + form.name_open + NAME + form.name_close)}"
    end, close = _loose(tags.end), _loose(form.call_close)
    end = f"{end}(?:\\s*{close})?|{close}" if close else end
    key_closes = "|".join(map(_loose, filter(None, (tags.key_close, tags.json_key_close))))
    return re.compile(
        f"(?P<head>{head})|(?P<end>{end})|(?P<close>{_loose(tags.value_close)})|"
        f'(?P<open>{_loose(tags.key_open)}(?P<key>[^\\s<>"]+)(?:{key_closes}))'
    )


def damaged_key(tags: TaggedArguments, keys: Collection[str]) -> re.Pattern[str]:
    """Matches one of these keys where a tag around it is missing, doubled or misspelled."""
    key = f"(?P<key>{'|'.join(map(re.escape, sorted(keys, key=len, reverse=True))) or '(?!)'})"
    opening = re.escape(tags.key_open.rstrip('="'))
    pieces = "|".join(re.escape(each) for each in words(tags.key_close) if TAG.fullmatch(each))
    whole = "|".join(map(_loose, filter(None, (tags.key_close, tags.json_key_close))))
    partly = rf"""["']?(?:(?:\s*(?:{pieces or ">"}))++|(?=\n))(?!\s*<)"""
    return re.compile(
        rf"""\s*(?P<opened>(?:{opening}[\s="']*+(?:name[="' ]++)?)+)?{key}"""
        rf"(?:{whole}|(?(opened){partly}|(?!)))" + r"\n?" * tags.key_close.endswith("\n")
    )


@dataclass(frozen=True)
class Boundary:
    cost: int
    # The value's text, and where the call goes on.
    start: int
    end: int
    resume: int
    is_repaired: bool
    # The tags that it leaves unpaired in the value.
    strays: int
    # It could be a call that was abandoned for another, or one whose closers are out of order.
    is_ambiguous: bool


class BoundarySearch:
    """`text` runs from the value's first markup to the end of the reply."""

    def __init__(
        self,
        text: str,
        form: ToolFormat,
        tags: TaggedArguments,
        unseen: Collection[str],
        required: Collection[str],
    ) -> None:
        self._text = text
        self._form = form
        self._tags = tags
        self._unseen = unseen
        self._required = required
        self._damaged_key = damaged_key(tags, unseen)
        self._marks = marks = list(_tag_finder(form, tags).finditer(text))
        # For the tags from each on: the closers and openers of both pairs that lack a partner,
        # where a run of closers ends, and whether the key is given again in the same call.
        self._unpaired = [[[0, 0], [0, 0]] for _ in range(len(marks) + 1)]
        self._past_closers = list(range(1, len(marks) + 1))
        self._is_repeated = [False] * len(marks)
        keys: set[str] = set()
        for index, mark in reversed(list(enumerate(marks))):
            pair, opens = _KINDS[str(mark.lastgroup)]
            self._unpaired[index] = counts = [[*each] for each in self._unpaired[index + 1]]
            if opens and counts[pair][0]:
                counts[pair][0] -= 1
            else:
                counts[pair][opens] += 1
            if self._next_kind(index) == mark.lastgroup == "close":
                self._past_closers[index] = self._past_closers[index + 1]
            self._is_repeated[index] = mark["key"] in keys
            keys = set() if mark.lastgroup == "end" else keys | {mark["key"]} & {*unseen}

    def best(self, key: str, before: str, *, is_cut: bool) -> Boundary:
        """`before` is the part of the value that has been handed over."""
        found = min(self._boundaries(key, before, is_cut), key=lambda b: b.cost, default=None)
        if found is None or found.is_ambiguous or (found.is_repaired and found.strays):
            raise MalformedError
        value = before + self._text[found.start : found.end]
        closer = fill(self._tags.value_close, {KEY: key})
        if found.strays and closer != self._tags.value_close and closer in value:
            # A closer that names this very key is too likely to be the value's own.
            raise MalformedError
        if found.is_repaired:
            # A piece of a tag may be what is left of the value's own.
            rest = _tag_finder(self._form, self._tags).sub("", value)
            if any(piece in rest for piece in TAG.findall(self._form.markup)):
                raise MalformedError
        if found.is_repaired and found.end == found.resume:
            # What stands in the closer's place may be a misspelling of it.
            last = re.search(r"</([^\s<>]*)>?\s*$", value)
            if last and (
                last[1] == key or f"</{last[1]}" in fill(self._tags.value_close, {KEY: ""})
            ):
                raise MalformedError
        return found

    def _boundaries(self, key: str, before: str, is_cut: bool) -> Iterator[Boundary]:
        text, marks = self._text, self._marks
        last_given = {mark["key"]: index for index, mark in enumerate(marks)}
        # The value's open tags, as indexes, and the count of its closers that had none.
        opened: tuple[list[int], list[int]] = ([], [])
        orphans = swallowed = 0
        is_doubled = not before and marks and not marks[0].start() and marks[0]["key"] == key
        for index, mark in enumerate(marks):
            if after := self._after(index, is_cut):
                cost, is_repaired, is_disordered = after
                start, strays = 0, orphans + len(opened[0]) + len(opened[1])
                if is_doubled and opened[1][:1] == [0]:
                    start, strays, is_repaired = marks[0].end(), strays - 1, True
                    start += self._tags.key_close[-1] == text[start] == "\n"
                closer = self._tags.value_close
                is_closed = mark.lastgroup == "close"
                has_break = closer.startswith("\n") or (closer.endswith("\n") and not is_closed)
                end = mark.start() - (has_break and text.endswith("\n", start, mark.start()))
                resume = marks[self._past_closers[index] - 1].end() if is_closed else end
                is_restarted = bool(opened[0]) and self._next_kind(opened[0][-1]) == "open"
                cost += _UNPAIRED * strays + _SLIP * is_repaired + _SWALLOWED_KEY * swallowed
                yield Boundary(
                    cost, start, end, resume, is_repaired, strays, is_restarted or is_disordered
                )
            pair, opens = _KINDS[str(mark.lastgroup)]
            if opens:
                opened[pair].append(index)
            elif opened[pair]:
                opened[pair].pop()
            else:
                orphans += 1
            swallowed += mark["key"] in self._required and last_given[mark["key"]] == index

    def _after(self, index: int, is_cut: bool) -> tuple[int, bool, bool] | None:
        """If the value can end at this tag: what the rest then costs, whether that is a repair,
        and whether an argument follows the end of the call."""
        text, marks, mark = self._text, self._marks, self._marks[index]
        if mark.lastgroup == "open":
            starts_line = "\n" not in self._tags.value_close or text.endswith("\n", 0, mark.start())
            is_own = mark["key"] in self._unseen and not self._is_repeated[index]
            is_key = is_own and (starts_line or mark["key"] in self._required)
            return (self._cost_from(index, 1, 0), True, False) if is_key else None
        if mark.lastgroup == "head":
            return None
        is_repaired = True
        if mark.lastgroup == "close":
            is_repaired = self._past_closers[index] > index + 1
            index = self._past_closers[index]
            kind, at = self._next_kind(index - 1), marks[index - 1].end()
            if kind == "open":
                is_foreign = marks[index]["key"] not in self._unseen
                return self._cost_from(index, 1, 0) + _SLIP * is_foreign, is_repaired, False
            if kind != "end" and self._damaged_key.match(text, at):
                return self._cost_from(index, 1, 1), True, False
            if kind != "end":
                is_last = not is_cut and self._is_over(index - 1)
                return (self._cost_from(index, 0, 0), True, False) if is_last else None
        cost = self._cost_from(index, 1, 0) + _SLIP * (not self._is_over(index))
        return cost, is_repaired, self._next_kind(index) == "open"

    def _cost_from(self, index: int, open_calls: int, open_values: int) -> int:
        pairs = zip(self._unpaired[index], (open_calls, open_values), strict=True)
        return _UNPAIRED * sum(abs(closers - due) + openers for (closers, openers), due in pairs)

    def _gap(self, index: int) -> str:
        """The text between a tag and the next."""
        following = self._marks[index + 1 : index + 2]
        return self._text[self._marks[index].end() : following[0].start() if following else None]

    def _next_kind(self, index: int) -> str | None:
        """Of the tag that follows this one, with only white space between."""
        is_next = index + 1 < len(self._marks) and not self._gap(index).strip()
        return self._marks[index + 1].lastgroup if is_next else None

    def _is_over(self, index: int) -> bool:
        """Whether only another call or the end of the reply follows this tag."""
        following = self._marks[index + 1 : index + 2]
        is_blank = self._gap(index).strip() in ("", self._form.calls_close, self._form.separator)
        return is_blank and all(each.lastgroup == "head" for each in following)
