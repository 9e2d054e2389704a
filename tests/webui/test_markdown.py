import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

_RENDER = """async (texts) => {
    const { markdownIn } = await import("/ui/markdown/render.js");
    const element = document.createElement("div");
    const draw = markdownIn(element);
    for (const text of texts) draw(text, (start, end) => text.slice(start, end));
    for (const button of element.querySelectorAll("button")) button.remove();
    return element.innerHTML;
}"""
_PIECES = [
    *("*", "**", "_", "`", "```", "~~", "# ", "> ", "- ", "1. ", "  ", "\n", "\n\n", "|", "|-|"),
    *("\\", "[", "](", ")", "<b>", "Q", "Q Q", "🦊", "\r\n", "\t"),
    *("$", "$$", "\\[", "\\]", "\\(", "\\)"),
]
_TAGS = {
    *("p", "h3", "h4", "h5", "h6", "hr", "pre", "code", "strong", "em", "del", "blockquote"),
    *("ul", "ol", "li", "div", "table", "thead", "tbody", "tr", "th", "td", "span"),
}


@pytest.fixture(scope="module")
def render(browser, keyed_server):
    """Draws each of the texts over the one before, as a stream does."""
    with browser.new_page() as page:
        page.goto(keyed_server.url)
        yield lambda *texts: page.evaluate(_RENDER, list(texts))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a **b *c*** `d*e*`", "<p>a <strong>b <em>c</em></strong> <code>d*e*</code></p>"),
        ("**a** and **b**", "<p><strong>a</strong> and <strong>b</strong></p>"),
        ("**a**/**b**: (*c*)", "<p><strong>a</strong>/<strong>b</strong>: (<em>c</em>)</p>"),
        ("__init__, a_b_c, 2*3*4 and \\*x\\*", "<p>__init__, a_b_c, 2*3*4 and *x*</p>"),
        (
            "```py\n  a <b>\n\n# c",
            '<pre data-language="py"><code>  a &lt;b&gt;\n\n# c</code></pre>',
        ),
        (
            "3. a\n   - b\n\n4. c\n\nd",
            '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
            "<p>d</p>",
        ),
        ("> a\n> b\n---", "<blockquote><p>a\nb</p></blockquote><hr>"),
        (
            "| a | b |\n|--|--|\n| | 2 |",
            '<div class="scrolls"><table><thead><tr><th>a</th><th>b</th></tr></thead>'
            "<tbody><tr><td></td><td>2</td></tr></tbody></table></div>",
        ),
        (
            "![a](http://a.test/i) [b](data:x)",
            '<p><a href="http://a.test/i" title="http://a.test/i" rel="noreferrer" '
            'target="_blank">a</a> [b](data:x)</p>',
        ),
    ],
)
def test_markdown_becomes_elements(render, text, expected):
    assert render(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "x = a**2 + b**2",
        "(a+b)**2 - (a-b)**n",
        "x**(1/2) + y**(1/3)",
        "a[0]**k * b[1]**k",
        "(a)*(b)*(c)",
        "f(*args,**kwargs) and g(*a,*b)",
        "src/**/*.js, **/test/** and /*c*/",
        "a~~b~~c",
        "from $5 to $10",
        "5$ and 6$",
        "$HOME/$USER, $PATH:$X and ${a}${b}",
        "an open \\[ and C:\\dir\\(x",
    ],
)
def test_arithmetic_and_globs_keep_their_marks(render, text):
    assert render(text) == f"<p>{text}</p>"


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("|1||3|", ["1", "", "3"]),
        ("||2||", ["", "2", ""]),
        ("1 || 3", ["1", "", "3"]),
        ("| 1 |", ["1", "", ""]),
        ("|1|2|3|4|", ["1", "2", "3", "4"]),
        ("| `a|b` | c\\|d | e", ["<code>a|b</code>", "c|d", "e"]),
    ],
)
def test_a_cell_stays_in_its_column(render, row, cells):
    assert re.findall("<td>(.*?)</td>", render(f"|a|b|c|\n|-|-|-|\n{row}")) == cells


def test_a_link_keeps_its_brackets(render):
    drawn = render("(see [a[0]](https://a.test/Heap_(data_structure)))")
    assert 'href="https://a.test/Heap_(data_structure)"' in drawn
    assert drawn.endswith(">a[0]</a>)</p>")


def test_endless_nesting_is_cut_off(render):
    assert render("> " * 20_000 + "deep").count("<blockquote>") == 12


@given(st.lists(st.sampled_from(_PIECES), max_size=30))
def test_a_stream_ends_like_the_whole_text_and_adds_no_foreign_element(render, pieces):
    text = "".join(pieces)
    whole = render(text)
    assert render("", *("".join(pieces[: end + 1]) for end in range(len(pieces)))) == whole
    assert set(re.findall(r"<(\w+)", re.sub(r'"[^"]*"', "", whole))) <= _TAGS
    if "```" not in text and "~~~" not in text:
        assert whole.count("Q") == text.count("Q")


@pytest.mark.parametrize(
    "text", [r"\[ x^2 \]", r"\(a_1 * b_1 * c\)", "$x_i$", "$$a|b$$", "\\[\n- a\n+ b_1_\n\\]"]
)
def test_a_formula_stays_as_written_until_it_is_typeset(render, text):
    assert re.fullmatch(f'<p><span class="formula.*">{re.escape(text)}</span></p>', render(text))


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("See https://a.test/x_y_z?q=1.", "https://a.test/x_y_z?q=1"),
        ("(at http://a.test/Heap_(data))", "http://a.test/Heap_(data)"),
        ("**https://a.test/**, <b>", "https://a.test/"),
        ("<https://a.test>", "https://a.test"),
        ("[https://a.test](https://a.test)", "https://a.test"),
    ],
)
def test_a_bare_url_is_a_link(render, text, address):
    assert re.findall(r'<a href="(.*?)".*?>(.*?)</a>', render(text)) == [(address, address)]
