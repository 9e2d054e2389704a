import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.chat.markup import highlighted, mathml
from foredraft.contracts.errors import InvalidRequestError


@given(
    st.text(st.sampled_from('ab1 "#/*\t\r\n🦊{'), max_size=40),
    st.sampled_from(["python", "js", "C++", "json", "bash", "diff"]),
)
def test_the_stretches_cover_the_code_as_a_browser_counts_it(code, language):
    covered = sum(length for length, _ in highlighted(code, language))
    assert covered == len(f"{code}\n".encode("utf-16-le")) // 2


def test_an_unknown_language_is_left_plain():
    assert highlighted("a = 1", "no such language") == []


@pytest.mark.parametrize(
    "tex", ["x^", r"a \\ b", r"\left( x", "{" * 100 + "x" + "}" * 100, "{" * 5000]
)
def test_a_bad_formula_is_the_requests_fault(tex):
    with pytest.raises(InvalidRequestError, match="not valid TeX"):
        mathml(tex, False)


def test_aligned_equations_keep_their_rows():
    assert str(mathml(r"\begin{aligned} a &= b \\ c &= d \end{aligned}", True)).count("'mtr'") == 2
