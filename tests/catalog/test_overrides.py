import pytest

from foredraft.catalog.overrides import override_sampling, override_speculation
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig

BASE = SpeculativeConfig(draft_model="org/small:Q4_0", draft_min=8, schedule="fixed")


def test_a_request_changes_only_what_it_names_in_either_spelling():
    config = override_speculation(BASE, {"method": "NGRAM", "num_speculative_tokens": 9})
    assert config == BASE.model_copy(update={"spec_type": "ngram-simple", "draft_max": 9})


def test_a_requests_bound_takes_the_recipes_other_bound_along():
    assert override_speculation(BASE, {"draft_max": 3}).draft_min == 3
    assert override_speculation(BASE, {"draft_min": 48}).draft_max == 48


def test_a_requests_shared_bound_holds_for_every_drafter_and_its_own_for_one():
    base = SpeculativeConfig(drafters={"ngram-mod": {"draft_min": 48, "ngram_size_n": 9}})
    assert base.for_drafter("ngram-mod").draft_max == 48
    capped = override_speculation(base, {"draft_max": 4}).for_drafter("ngram-mod")
    assert (capped.draft_min, capped.draft_max, capped.ngram_size_n) == (4, 4, 9)
    own = override_speculation(base, {"drafters": {"suffix": {"draft_max": 2}}})
    assert [own.for_drafter(name).draft_max for name in ("suffix", "ngram-mod")] == [2, 48]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("draft_model", "/models/x.gguf"),
        ("model", "org/repo"),
        ("draft_device", "CPU"),
        ("draft_gpu_layers", 0),
        ("draft_max", -1),
        ("draft_min", 5000),
        ("spec_type", "magic"),
        ("draftmax", 3),
        ("enforce_eager", True),
    ],
)
def test_a_path_a_device_or_a_bad_value_is_the_requests_fault(key, value):
    with pytest.raises(InvalidRequestError) as caught:
        override_speculation(BASE, {key: value})
    assert caught.value.param == f"speculative_config.{key}"


def test_sampling_keeps_the_recipes_values_where_the_request_is_silent():
    base = SamplingConfig(temperature=0.2, top_k=20)
    request = {"temperature": 0, "top_k": None, "messages": [], "processors": [{"name": "x"}]}
    assert override_sampling(base, request) == SamplingConfig(temperature=0, top_k=20)


def test_a_bad_sampling_value_names_its_field():
    with pytest.raises(InvalidRequestError, match="top_p: is 2") as caught:
        override_sampling(SamplingConfig(), {"top_p": 2})
    assert caught.value.param == "top_p"
