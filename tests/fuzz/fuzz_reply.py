"""Fuzzes the reply parsers: `python -m tests.fuzz.fuzz_reply -max_total_time=30`, with atheris."""

import sys
from dataclasses import astuple

SCHEMAS = {"edit": {"properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}}


def markup_of(form):
    """Pieces from which both well-formed and broken replies can be put together."""
    whole = form.write_arguments({"path": "a", "line": 1})
    pieces = [form.calls_open, form.trigger, form.head("edit", "abcDEF123"), whole, form.tail]
    pieces += [form.calls_open + form.head("edit") + whole + form.tail, form.calls_close]
    pieces += [form.separator, form.call_open, form.name_close, *astuple(form.arguments)]
    if channels := form.channels:
        pieces += [*astuple(channels.reasoning)[:2], form.layout.restart, form.layout.answer_open]
    pieces += ["<think>", "</think>", "edit", "path", "line", '"name"', '"arguments"', "null"]
    return [*filter(None, pieces), *'{}[]<>":,\\\n 1é', "x" * 150]


def check_reply(form, pieces, *, in_reasoning):
    from foredraft.chat.formats import REASONING_TAGS
    from foredraft.chat.parsing.parser import ReplyParser, ReplyShape
    from foredraft.chat.reply import assemble
    from foredraft.chat.schema import load_arguments

    tags = form.channels.reasoning if form.channels else REASONING_TAGS[0]

    def read(split):
        parser = ReplyParser(ReplyShape(form, SCHEMAS, reasoning=tags, in_reasoning=in_reasoning))
        reply = assemble(
            [*(part for text in split for part in parser.feed(text)), *parser.finish()]
        )
        calls = zip(reply.tool_calls, parser.outcomes, strict=True)
        return reply.reasoning, reply.content, [(c.name, c.arguments, how) for c, how in calls]

    text = "".join(pieces)
    reasoning, content, calls = whole = read([text])
    assert read(pieces) == whole
    assert read(text) == whole
    for name, arguments, outcome in calls:
        is_usable = name in SCHEMAS and "raw" not in load_arguments(arguments)
        assert is_usable == (outcome != "malformed")
    if not calls and not form.channels:
        assert (reasoning + content).count("é") == text.count("é"), "text was lost"


def main():
    import atheris

    with atheris.instrument_imports(include=["foredraft"]):
        import foredraft.chat.parsing.parser  # noqa: F401
        from foredraft.chat.formats import NATIVE_FORMATS, TAUGHT_FORMATS

    forms = [(form, markup_of(form)) for form in (*NATIVE_FORMATS, *TAUGHT_FORMATS)]

    def run(data):
        if data:
            form, markup = forms[data[0] // 2 % len(forms)]
            pieces = [chr(b) if b < 128 else markup[b % len(markup)] for b in data[1:]]
            check_reply(form, pieces, in_reasoning=bool(data[0] % 2))

    atheris.Setup([sys.argv[0], "-max_len=48", *sys.argv[1:]], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
