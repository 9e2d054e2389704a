from hypothesis import given
from hypothesis import strategies as st

from foredraft.children.protocol import FrameReader, frame
from foredraft.contracts.errors import ContextOverflowError, InvalidRequestError
from foredraft.contracts.events import Delta, Failed, Logprobs, Token
from foredraft.workers.process.messages import Cancel, pack, unpack


@given(st.lists(st.text(max_size=40), max_size=6), st.integers(1, 200))
def test_messages_survive_any_split(ids, size):
    sent = [Cancel(each) for each in ids]
    data = b"".join(map(frame, sent))
    reader = FrameReader()
    pieces = (data[at : at + size] for at in range(0, len(data), size))
    assert [message for piece in pieces for message in reader.feed(piece)] == sent


def test_events_and_errors_cross_whole():
    delta = Delta("a", 1, "hi", (Token(5, "suffix", Logprobs(-1.0, ((5, -1.0),))), Token(6)))
    errors = [InvalidRequestError("No.", "grammar"), ContextOverflowError(9, 8)]
    report = [pack(delta), *(pack(Failed("a", error)) for error in errors)]
    ((packed, invalid, overflow),) = FrameReader().feed(frame(report))
    assert unpack(packed) == delta
    assert (str(invalid.error), invalid.error.param) == ("No.", "grammar")
    assert (overflow.error.prompt_tokens, overflow.error.context_size) == (9, 8)
