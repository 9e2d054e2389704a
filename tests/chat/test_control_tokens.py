import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.prompter import Prompter
from foredraft.llama.vocabulary import LlamaVocabulary
from tests.chat.samples import TOOLS, ByteVocabulary, ask, written

PIECES = ["<|im_start|>", "<|im_end|>", "<|im_", "end|>", "<|endoftext|>", "user", " ", "\n", "é1"]
texts = st.lists(st.sampled_from(PIECES)).map("".join)


@pytest.fixture(scope="module")
def vocabulary(small_model):
    return LlamaVocabulary.open(small_model)


@given(texts)
def test_a_templates_own_text_has_the_tokens_of_tokenizing_it_whole(vocabulary, text):
    assert ControlTokens(vocabulary).encode(text) == vocabulary.encode(text, special=True)


@given(texts)
def test_guarded_text_has_the_tokens_of_plain_text(vocabulary, text):
    control = ControlTokens(vocabulary)
    assert control.encode(control.guard(text)) == vocabulary.encode(text)


def test_smollm2s_hints_are_runs_of_the_tokens_that_it_will_write(vocabulary):
    prompter = Prompter(vocabulary, vocabulary.chat_template)
    form = prompter.traits.format
    assert form.name == "smollm2"
    reply = written(form, ("edit", {"path": "main"})) + "<|im_end|>"
    tokens = tuple(vocabulary.encode(reply, special=True))
    value = tokens.index(*vocabulary.encode("main"))
    assert {tokens[:value], tokens[value + 1 :]} <= set(prompter.prompt(ask(tools=TOOLS)).hints)


class SentencePieceLike(ByteVocabulary):
    """Puts a space before each text; its control tokens take the white space after them."""

    def encode(self, text, *, special=False):
        if special:
            return super().encode(text.replace("|>\n", "|>"), special=True)
        return super().encode(text and " " + text)


def test_sentencepiece_quirks_are_kept_in_prompts_and_out_of_hints():
    vocabulary = SentencePieceLike()
    control = ControlTokens(vocabulary)
    assert vocabulary.decode(control.encode("<|im_end|>\nuser")) == "<|im_end|> user"
    assert vocabulary.decode(control.encode_continuation('"}')) == '"}'
