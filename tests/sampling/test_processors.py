import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.recipe import SamplingConfig
from foredraft.sampling.dry import Dry
from foredraft.sampling.processors import OccurrencePenalty, RepeatPenalty
from tests.sampling.fakes import SIZE, VOCABULARY, ByteVocabulary, sample_all, sampler


def processed(processor, output, logit=0.0):
    for token in output:
        processor.commit(token)
    row = np.full(SIZE, logit, dtype=np.float32)
    processor.process(row)
    return {int(token): float(row[token]) for token in np.flatnonzero(row != logit)}


def test_presence_counts_once_and_frequency_every_time():
    config = SamplingConfig(presence_penalty=0.5, frequency_penalty=0.25)
    assert processed(OccurrencePenalty(config, SIZE), [3, 3, 3, 4]) == {3: -1.25, 4: -0.75}


@pytest.mark.parametrize(("logit", "penalised"), [(4.0, 2.0), (-4.0, -8.0)])
@pytest.mark.parametrize(("window", "tokens"), [(3, [2, 3]), (-1, [1, 2, 3])])
def test_the_repeat_penalty_covers_its_window_once(logit, penalised, window, tokens):
    penalty = RepeatPenalty(SamplingConfig(repeat_penalty=2, repeat_last_n=window), [1, 2])
    assert processed(penalty, [3, 3], logit) == dict.fromkeys(tokens, penalised)


def plain_dry(text, allowed, window):
    text = text if window == -1 else text[-window:]
    longest = {}
    for consumer in range(1, len(text)):
        length = 0
        while length < consumer and text[consumer - 1 - length] == text[-1 - length] != ord("\n"):
            length += 1
        if length >= allowed and text[consumer] != ord("\n"):
            longest[text[consumer]] = max(length, longest.get(text[consumer], 0))
    return {token: -0.5 * 2.0 ** (length - allowed) for token, length in longest.items()}


letters = st.lists(st.sampled_from(b"aaabbc\n"), max_size=30)


@given(letters, letters, st.integers(1, 3), st.sampled_from([-1, 4, 12]))
def test_dry_matches_its_plain_definition(prompt, output, allowed, window):
    config = SamplingConfig(
        dry_multiplier=0.5, dry_base=2, dry_allowed_length=allowed, dry_penalty_last_n=window
    )
    dry = Dry(config, prompt, VOCABULARY.pieces)
    assert processed(dry, output) == plain_dry(prompt + output, allowed, window)


def test_a_dry_breaker_may_span_tokens():
    def penalties(breakers):
        config = SamplingConfig(dry_multiplier=1, dry_base=2, dry_sequence_breakers=breakers)
        return processed(Dry(config, (), VOCABULARY.pieces), b"x--abc x--ab")

    assert penalties(()) == {ord("c"): -8}
    assert penalties(("--",)) == {ord("c"): -1}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("target", [2.0, 5.0])
def test_mirostat_holds_surprise_near_its_target(version, target):
    row = (-1.1 * np.log(np.arange(1, 5001))).astype(np.float32)
    steered = sampler(vocabulary=ByteVocabulary(5000), mirostat=version, mirostat_tau=target)
    tokens = sample_all(steered, [row] * 800)[200:]
    chances = np.unique(tokens, return_counts=True)[1] / len(tokens)
    assert -(chances * np.log2(chances)).sum() == pytest.approx(target, abs=0.5)
