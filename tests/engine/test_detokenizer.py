from hypothesis import given
from hypothesis import strategies as st

from foredraft.engine.detokenizer import TextStream

ALPHABET = "ab é世🙂"


@given(
    st.text(ALPHABET, max_size=30),
    st.lists(st.text(ALPHABET, max_size=3), max_size=3),
    st.lists(st.integers(1, 6), min_size=120, max_size=120),
)
def test_the_joined_stream_is_the_text_up_to_the_first_stop_however_its_bytes_are_split(
    text, stops, sizes
):
    data, stream, parts, end = text.encode(), TextStream(stops), [], 0
    while end < len(data) and not stream.stop:
        size = sizes.pop()
        parts.append(stream.add(data[end : end + size]))
        end += size
    seen = data[:end].decode(errors="ignore")
    cut = min((seen.index(stop) for stop in stops if stop and stop in seen), default=None)
    assert "".join(parts) + stream.flush() == seen[:cut]
    assert (stream.stop is None) == (cut is None)


def test_text_is_held_back_only_while_it_may_become_a_stop():
    stream = TextStream(["END"])
    assert [stream.add(piece) for piece in (b"an E", b"N", b"T", b"E")] == ["an ", "", "ENT", ""]
    assert stream.flush() == "E"


def test_half_a_character_at_the_end_becomes_the_replacement_character():
    stream = TextStream([])
    assert stream.add("a世".encode()[:2]) + stream.flush() == "a\ufffd"
