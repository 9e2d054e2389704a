from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from foredraft.api.llama_server.results import LineLimits


def expected(text, indent):
    first, *others = text.split("\n")
    for count, line in enumerate(others):
        if line.strip() and len(line) - len(line.lstrip()) < indent:
            return "\n".join([first, *others[:count], ""])
    return text


@given(st.text(" \t\nab", max_size=30), st.integers(0, 3), st.lists(st.integers(0, 30)))
def test_the_text_ends_before_the_first_line_indented_less_however_it_is_split(text, indent, cuts):
    limits = LineLimits(indent, 0)
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), 30])]
    assert "".join(map(limits.feed, pieces)) + limits.finish() == expected(text, indent)


def test_time_ends_the_text_only_at_a_line_break():
    limits = LineLimits(0, 1.0, clock=iter([0, 0.5, 2, 3]).__next__)
    assert [limits.feed(text) for text in ("a", "\nb", "c", "d\ne")] == ["a", "\nb", "c", "d\n"]
    assert limits.reached
