"""A conversation to the prompt that a model was trained to answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from foredraft.chat import jinja
from foredraft.chat.control_tokens import ControlTokens, split_at_images, unguard
from foredraft.chat.conversation import Conversation, Message, NamedTool, Tool, omission_notes
from foredraft.chat.formatter import ChatFormatter
from foredraft.chat.grammars.reply import reply_grammar
from foredraft.chat.hints import call_hints
from foredraft.chat.history import guarded
from foredraft.chat.images import readable_images
from foredraft.chat.parsing.parser import ReplyParser, ReplyShape
from foredraft.chat.probing.renderer import Renderer
from foredraft.chat.probing.traits import find_traits
from foredraft.chat.reasoning import engine_reasoning, opening, template_variables
from foredraft.chat.reply import VerbatimParser
from foredraft.chat.schema import Schema
from foredraft.chat.schema.normal import SchemaError, normalise
from foredraft.chat.spans import field_starts
from foredraft.chat.template import TemplateLimitError, template_source
from foredraft.contracts.errors import ContextOverflowError, InvalidRequestError, ModelLoadError
from foredraft.contracts.requests import Grammar, Image, Reasoning
from foredraft.contracts.vocabulary import Vocabulary

# A shorter text is quickly counted whole, and its error then has the exact count.
_ALWAYS_COUNTED = 1 << 17
# Few texts average longer tokens, so hardly any that fits is tokenized twice.
_CHARACTERS_A_TOKEN = 8
_WINDOW = 1 << 14
# A window's edge may cut a word or a control token's spelling, which adds tokens.
_EDGE_TOKENS = 16


@dataclass(frozen=True)
class Prompt:
    """The fields of a `GenerationRequest` that a prompt decides. A raw one has few of them."""

    tokens: tuple[int, ...]
    images: tuple[Image, ...] = ()
    boundaries: tuple[int, ...] = ()
    last_user_end: int | None = None
    field_starts: tuple[tuple[int, str], ...] = ()
    hints: tuple[tuple[int, ...], ...] = ()
    spelled_tokens: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    # Its budget is None unless the conversation sets one or turns reasoning off.
    reasoning: Reasoning | None = None
    # Added to the request's own stop strings.
    stop: tuple[str, ...] = ()
    # What was asked for and is not done, for the log.
    notes: tuple[str, ...] = ()
    # Makes a parser; each choice needs its own.
    new_parser: Callable[[], ReplyParser | VerbatimParser] = VerbatimParser


@dataclass(frozen=True)
class _Rendered:
    # Guarded, with a mark for each image.
    text: str
    images: list[tuple[bytes, str]]
    question: str | None
    shape: ReplyShape
    budget: int | None


class Prompter:
    """Made once for a model. It blocks, and is safe to use from several threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str | None,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        sees_images: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self._sees_images = sees_images
        self._control = control = ControlTokens(vocabulary)
        source, stop = template_source(template, vocabulary)
        fixed = {
            "bos_token": control.spelling(vocabulary.bos),
            "eos_token": control.spelling(vocabulary.eos),
        }
        try:
            self._renderer = Renderer(source, fixed, dict(template_kwargs or {}))
            self.traits = find_traits(source, self._renderer, control)
        except TemplateLimitError as error:
            raise ModelLoadError(f"{error} Set recipe_options.chat_template.") from None
        # Some GGUFs do not mark as an end token what their template ends a reply with.
        endings = (*stop, *self.traits.format.stop, self.traits.stop)
        self._stop = tuple(
            ending
            for ending in dict.fromkeys(endings)
            if ending and vocabulary.control_tokens.get(ending) not in vocabulary.end_tokens
        )

    def prompt(self, conversation: Conversation, context_size: int | None = None) -> Prompt:
        """A text far too long for `context_size` is refused before it is all tokenized."""
        try:
            return self._prompt(conversation, context_size)
        except RecursionError:
            raise InvalidRequestError("A schema or a tool call is nested too deeply.") from None

    def text(self, conversation: Conversation) -> str:
        """The prompt as text, without the start token that tokenizing adds again."""
        text = unguard("".join(split_at_images(self._render(conversation, []).text)[::2]))
        bos = self._vocabulary.bos if self._vocabulary.adds_bos else None
        return text.removeprefix(self._control.spelling(bos))

    def _prompt(self, conversation: Conversation, context_size: int | None) -> Prompt:
        control, form, notes = self._control, self.traits.format, list[str]()
        # Rendering takes time too. Templates may shorten the assistant's turns, but no others.
        said = "".join(each.content for each in conversation.messages if each.role != "assistant")
        check_length(said, self._vocabulary.encode, context_size)
        rendered = self._render(conversation, notes)
        check_length(rendered.text, control.encode, context_size)
        tokens, images, last_user_end = self._tokens(rendered)
        shape = rendered.shape
        layout, tags = form.layout, shape.reasoning
        markup = [*self._stop, layout.restart, *layout.text_opens, *layout.text_closes]
        markup += [form.markup, *form.result_markers] if shape.tools or form.channels else []
        markup += [tags.open, tags.close] if tags else []
        ends = self.traits.message_ends | self._vocabulary.end_tokens
        ending = form.stop[0] if form.stop else self.traits.ending
        grammar = reply_grammar(conversation, shape, control, notes)
        boundaries = tuple(i for i in range(2, len(tokens)) if tokens[i - 1] in ends)
        pieces = self._vocabulary.pieces
        return Prompt(
            tokens=tuple(tokens),
            images=tuple(images),
            boundaries=boundaries,
            last_user_end=last_user_end,
            field_starts=field_starts(conversation, [pieces[t] for t in tokens], boundaries),
            hints=call_hints(shape.tools, form, tags, ending, control),
            spelled_tokens=frozenset(control.found_in(" ".join(markup))),
            grammar=grammar,
            reasoning=engine_reasoning(
                shape, rendered.budget, control, has_grammar=grammar is not None
            ),
            stop=self._stop,
            notes=tuple(notes),
            new_parser=partial(ReplyParser, shape),
        )

    def _render(self, conversation: Conversation, notes: list[str]) -> _Rendered:
        if not conversation.messages:
            raise InvalidRequestError("There must be at least one message.", "messages")
        guard, traits = self._control.guard, self.traits
        notes += omission_notes(conversation.omitted)
        readable, files = readable_images(conversation.messages, notes, sees=self._sees_images)
        images = [(files[each.source], each.param) for m in readable for each in m.images]
        messages = guarded(readable, guard)
        last = messages[-1]
        continues = conversation.continue_last and last.role == "assistant" and not last.tool_calls
        conversation = replace(conversation, continue_last=continues)

        callable_tools = _callable_tools(conversation)
        tools = conversation.tools
        # A template explains how to call only beside its list of tools.
        listed = [tool for tool in tools if not tool.deferred] or tools
        schemas = {tool.name: _normal(tool, index, notes) for index, tool in enumerate(tools)}
        notes += [
            f"{t.param}: not enforced: {t.unenforced}" for t in callable_tools if t.unenforced
        ]
        requested = guard(conversation.template_kwargs)
        variables = template_variables(
            self._renderer.defaults, requested, traits, opt_in=conversation.reasoning_is_opt_in
        )
        text = ChatFormatter(self._renderer, traits, guard, notes).text(
            messages[:-1] if continues else messages,
            [(tool, schemas[tool.name]) for tool in listed],
            variables | {jinja.NOW: conversation.began},
            generation=continues or conversation.add_generation_prompt,
        )
        added, shape = opening(text, conversation, variables, traits)
        shape = replace(
            shape,
            tools={tool.name: schemas[tool.name] for tool in callable_tools},
            parallel=conversation.parallel_tool_calls,
            strict=frozenset(tool.name for tool in callable_tools if tool.strict),
        )
        is_off = variables.get("enable_thinking") is False and not traits.format.channels
        return _Rendered(
            text + added + (last.content if continues else ""),
            images,
            _last_question(messages),
            shape,
            0 if is_off and not traits.switch else conversation.reasoning_budget,
        )

    def _tokens(self, rendered: _Rendered) -> tuple[list[int], list[Image], int | None]:
        """The prompt, its images, and its length at the end of the last user message."""
        text, cut = rendered.text, self._question_end(rendered)
        bos = self._vocabulary.bos
        is_written = text.startswith(self._control.spelling(bos))
        tokens = [bos] if bos is not None and self._vocabulary.adds_bos and not is_written else []
        images, lengths = [], []
        for half in (text[:cut], text[cut:]):
            for index, piece in enumerate(split_at_images(half)):
                if index % 2:
                    images.append(Image(len(tokens), *rendered.images[int(piece)]))
                else:
                    self._control.extend(tokens, piece)
            lengths.append(len(tokens))
        return tokens, images, lengths[0] if cut else None

    def _question_end(self, rendered: _Rendered) -> int:
        """Just past a control token, where a cut changes no token. 0 if it cannot be told."""
        closing = self.traits.question_end
        if rendered.question is None or not closing:
            return 0
        tail = rendered.question[-200:]
        for ending in (tail + closing, tail.strip() + closing):
            if (start := rendered.text.rfind(ending)) >= 0:
                return start + len(ending)
        return 0


def _last_question(messages: Sequence[Message]) -> str | None:
    return next((each.content for each in reversed(messages) if each.role == "user"), None)


def _normal(tool: Tool, index: int, notes: list[str]) -> Schema:
    try:
        return normalise(tool.parameters).schema
    except SchemaError as error:
        notes.append(f"{tool.param or f'tools[{index}]'}: its types are not read: {error}")
        return {}


def _callable_tools(conversation: Conversation) -> Sequence[Tool]:
    choice, tools = conversation.tool_choice, conversation.callable_tools
    if isinstance(choice, NamedTool):
        if named := [tool for tool in tools if tool.name == choice.name]:
            return named
        raise InvalidRequestError(
            f"tool_choice names '{choice.name}', which is not among the tools.", "tool_choice"
        )
    if choice == "required" and not tools:
        raise InvalidRequestError(
            "tool_choice requires a call, but no tool is given.", "tool_choice"
        )
    return tools


class EstimatedOverflowError(ContextOverflowError):
    """The count is that of the prompt's beginning, scaled to its length."""

    def __str__(self) -> str:
        return super().__str__().replace("prompt has", "prompt has about")


def check_length(text: str, encode: Callable[[str], list[int]], context_size: int | None) -> None:
    if context_size is None or len(text) <= max(
        _ALWAYS_COUNTED, _CHARACTERS_A_TOKEN * context_size
    ):
        return
    count = 0
    for windows, end in enumerate(range(_WINDOW, len(text), _WINDOW), 1):
        count += len(encode(text[end - _WINDOW : end]))
        if count - windows * _EDGE_TOKENS >= context_size:
            raise EstimatedOverflowError(count * len(text) // end, context_size)
