import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.catalog.formats.modelfile import parse_modelfile
from foredraft.catalog.validation import FieldError

WRITTEN = '''# A remark
from ./m.gguf
  PARAMETER temperature 0.2 # cool
PARAMETER\tnum_ctx 512
parameter use_mmap False
PARAMETER stop "<|im_end|>"
PARAMETER stop ### Human:
PARAMETER stop "
"
SYSTEM """Say "arr".
FROM now on, # always."""
LICENSE "Two
lines"
'''


def test_a_modelfile_becomes_a_recipes_settings():
    modelfile = parse_modelfile(WRITTEN)
    assert (modelfile.bases, modelfile.warnings()) == (("./m.gguf",), ())
    assert modelfile.settings() == {
        "system": 'Say "arr".\nFROM now on, # always.',
        "sampling": {"temperature": 0.2, "stop": ["<|im_end|>", "### Human:", "\n"]},
        "recipe_options": {"ctx_size": 512, "mmap": False},
    }


def test_what_is_left_out_is_named():
    text = "FROM m\nTEMPLATE {{ .Prompt }}\nMESSAGE user hi\nPARAMETER temprature 1"
    warnings = " ".join(parse_modelfile(text).warnings())
    assert all(word in warnings for word in ("TEMPLATE", "MESSAGE", "temprature"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SYSTEM hi", "no FROM"),
        ("FROM m\n\nPARAMTER top_k 1", "line 3.*Did you mean PARAMETER"),
        ('FROM m\nSYSTEM """open', "line 2.*never closed"),
        ("FROM m\nSYSTEM one\nand two", "line 3.*several lines"),
        ("FROM m\nPARAMETER temperature 0,7", "line 2.*should be a number"),
        ("FROM m\nPARAMETER", "line 2.*a name and a value"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, cause):
    with pytest.raises(FieldError, match=cause):
        parse_modelfile(text)


@given(st.text('ab #"\n\tFROM').filter(lambda text: '"""' not in text))
def test_any_system_message_survives_triple_quotes(text):
    assert parse_modelfile(f'FROM m\nSYSTEM """{text}"""\nPARAMETER top_k 1').system == text
