"""A vocabulary of bytes, tools and conversations, for the tests of this package."""

import json
import re
from functools import partial

import numpy as np
import pytest

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.conversation import Conversation, Message, Tool, ToolCall
from foredraft.chat.formats import NATIVE_FORMATS, TAUGHT_FORMATS
from foredraft.chat.grammars.reply import reply_grammar
from foredraft.chat.parsing.parser import ReplyParser, ReplyShape
from foredraft.chat.reply import assemble
from foredraft.chat.schema.normal import normalise
from foredraft.sampling.constraint import Constraint

FORMATS = (*NATIVE_FORMATS, *TAUGHT_FORMATS)


def formats(wanted=lambda form: True):
    """Runs a test for each format of which this holds."""
    return pytest.mark.parametrize("form", [*filter(wanted, FORMATS)], ids=lambda form: form.name)


CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
# The same, for a model that always reasons.
THINKING = CHATML + ("{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}")

_MARKER = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]")
_ENDS = ("</s>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<turn|>")


class ByteVocabulary:
    """Bytes, and a control token for everything in `source` that looks like one."""

    def __init__(self, source=CHATML, *, adds_bos=False, ends=_ENDS):
        spellings = ["<s>", "</s>", *sorted(set(_MARKER.findall(source)))]
        self.control_tokens = {text: 256 + index for index, text in enumerate(spellings)}
        self.pieces = [bytes([byte]) for byte in range(256)] + [s.encode() for s in spellings]
        self.end_tokens = frozenset(self.control_tokens[s] for s in ends if s in spellings)
        self.bos, self.eos, self.adds_bos = 256, 257, adds_bos
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings))})")

    def encode(self, text, *, special=False):
        if not special:
            return list(text.encode(errors="replace"))
        tokens = []
        for index, piece in enumerate(self._control.split(text)):
            tokens += [self.control_tokens[piece]] if index % 2 else self.encode(piece)
        return tokens

    def decode(self, tokens):
        return b"".join(self.pieces[token] for token in tokens).decode()


EDIT = Tool(
    "edit",
    "Changes a file.",
    {
        "type": "object",
        "properties": {
            "content": {"type": "string"},
            "dry": {"type": "boolean"},
            "line": {"type": "integer"},
            "mode": {"type": "string", "enum": ["append", "replace"]},
            "options": {"type": "object", "properties": {"tags": {"type": "array"}}},
            "path": {"type": "string", "description": "Where the file is."},
        },
        "required": ["path"],
    },
)
NOW = Tool("now", "Tells the time.", {"type": "object", "properties": {}})
TOOLS = (EDIT, NOW)
SCHEMAS = {tool.name: tool.parameters for tool in TOOLS}

ARGUMENTS = {
    "content": '  if a < b:\n\tprint("é {\\} 😀 </div>")\n',
    "dry": True,
    "line": -3,
    "mode": "append",
    "options": {"tags": ["x", 1.5, False]},
    "path": "42",
}

QUESTION = Message("user", "Fix the file.")


def call(name, arguments, call_id="call_1"):
    return ToolCall(call_id, name, json.dumps(arguments, ensure_ascii=False))


def ask(*later, **options):
    return Conversation((QUESTION, *later), **options)


def written(form, *calls):
    """What a model of this format writes for the (name, flat arguments) pairs."""
    return form.join(
        [
            form.write(name, form.write_arguments(args), "abcDEF123", str(index))
            for index, (name, args) in enumerate(calls)
        ]
    )


def parser_for(form, tools=SCHEMAS, **shape):
    return partial(ReplyParser, ReplyShape(form, tools, **shape))


def parse(parser, *pieces, is_cut=False):
    """The reasoning, the content, and each call's name and JSON text."""
    parts = [part for piece in pieces for part in parser.feed(piece)]
    message = assemble([*parts, *parser.finish(is_cut=is_cut)])
    assert len(parser.outcomes) == len(message.tool_calls)
    return message.reasoning, message.content, [(c.name, c.arguments) for c in message.tool_calls]


def loaded(arguments):
    """None for arguments that a client would refuse, since they are not JSON."""
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def parse_at_every_split(new_parser, text, outcomes=None, *, is_cut=False):
    splits = [(text[:cut], text[cut:]) for cut in range(len(text))]
    whole = parse(parser := new_parser(), text, is_cut=is_cut)
    assert outcomes is None or parser.outcomes == outcomes, whole
    for pieces in (text, *splits):
        assert parse(new_parser(), *pieces, is_cut=is_cut) == whole, pieces
    reasoning, content, calls = whole
    return reasoning, content, [(name, loaded(arguments)) for name, arguments in calls]


def permits(prompt, vocabulary, text):
    """Whether the prompt's grammar lets a model write the text and then end."""
    tokens = [*vocabulary.encode(text, special=True), vocabulary.eos]
    return Constraint(prompt.grammar, vocabulary).permitted(tokens) == len(tokens)


class Constrained:
    def __init__(self, form, tools, *, markers_are_tokens=True, **options):
        self.form = form
        self.vocabulary = ByteVocabulary(
            f"{form.markup} {form.layout}" if markers_are_tokens else ""
        )
        conversation = ask(tools=tools, **options)
        schemas = {tool.name: normalise(tool.parameters).schema for tool in tools}
        self.shape = ReplyShape(form, schemas, conversation.parallel_tool_calls)
        self.grammar = reply_grammar(conversation, self.shape, ControlTokens(self.vocabulary), [])

    def permits(self, *calls):
        return self.permits_text(written(self.form, *calls))

    def permits_text(self, text):
        return permits(self, self.vocabulary, text)

    def babble(self, seed):
        """What a model with random preferences writes under the grammar."""
        random, tokens = np.random.default_rng(seed), []
        constraint = Constraint(self.grammar, self.vocabulary)
        while len(tokens) < 2000:
            logits = random.random(len(self.vocabulary.pieces), dtype=np.float32)
            constraint.process(logits)
            if (token := int(logits.argmax())) == self.vocabulary.eos:
                break
            constraint.commit(token)
            tokens.append(token)
        return self.vocabulary.decode(tokens)


def chain(length, link):
    """A schema whose definitions each hold a reference to the next, as `link` wraps it."""
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    definitions[f"d{length}"] = {"type": "integer"}
    return {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": definitions}
