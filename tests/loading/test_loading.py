"""Loading and decoding on the real SmolLM2-135M."""

import json

import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading.engine import load_engine
from foredraft.loading.fit.dry_runs import cell_bytes
from foredraft.loading.measure import records, threads
from foredraft.platform import memory
from tests.support.scripted_model import generate

# Keys and values of 3 heads of 64, in 30 layers, at 2 bytes each.
CELL_BYTES = 2 * 3 * 64 * 30 * 2


def load(model, draft=None, config=None, **options):
    recipe = Recipe(
        model_name="small",
        checkpoints={"main": str(model)},
        recipe_options={"threads": 1, "flash_attn": True} | options,
        speculative_config=config or {},
    )
    return load_engine(ModelSpec(recipe, model, draft))


def test_a_dry_run_finds_the_size_of_the_kv_cache(small_model):
    model = LlamaModel(small_model, dry_run=True)
    # The kernels, if an earlier test installed them, keep a little beside the cells.
    found = cell_bytes(model, ContextSettings(cells=4096, slots=4))
    assert CELL_BYTES <= found <= CELL_BYTES * 1.03
    model.close()


def test_a_context_reduced_to_fit_free_memory_is_reported(small_model, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 800 << 20)
    info = load(small_model).info
    assert 256 <= info.context_size < 8192
    assert f"reduced from 8192 to {info.context_size} tokens" in " ".join(info.degraded)


def test_an_unknown_device_names_those_there_are(small_model):
    with pytest.raises(ModelLoadError, match=r"recipe_options\.device names 'npu7'.*CPU"):
        load(small_model, device="npu7")


def test_a_real_draft_model_and_suffix_work_together_and_change_nothing(small_model):
    engine = load(small_model, small_model, {"schedule": "fixed", "draft_max": 6}, ctx_size=512)
    assert engine.info.drafters == ("suffix", "learned", "draft-simple")
    prompt = tuple(LlamaVocabulary.open(small_model).encode("one, two, three; one, two, three; a"))
    outcomes = [
        generate(engine, GenerationRequest("a", prompt, SamplingConfig(seed=5), config, 40))
        for config in (None, SpeculativeConfig(spec_type="none"))
    ]
    by_drafter = outcomes[0].finished.speculation.by_drafter
    assert by_drafter["draft-simple"].accepted_tokens > 10
    assert by_drafter["suffix"].draft_tokens > 0
    if engine.info.batch_invariant:
        assert outcomes[0].ids == outcomes[1].ids


def test_tuning_is_remembered_unless_the_record_is_damaged_or_the_machine_was_busy(
    small_model, tmp_path, monkeypatch
):
    runs = []

    def run(trial, counts, modes):
        runs.append(measure(trial, counts, modes))
        return runs[-1]

    measure = threads._Trial.run
    monkeypatch.setattr(threads._Trial, "run", run)
    monkeypatch.setattr(threads, "_CONTEXT", 64)
    monkeypatch.setattr(records.Disturbance, "happened", lambda _: False)
    model, settings = LlamaModel(small_model), ContextSettings(cells=256, slots=1)

    def tune(count=1, flash_attn=None):
        watch = records.Disturbance()
        return threads.tune(model, settings, count, flash_attn, tmp_path, "CPU", watch)

    first, second = (tune() for _ in range(2))
    assert runs == [first] == [second]
    (record,) = tmp_path.iterdir()
    assert json.loads(record.read_text())["flash_attn"] == first.flash_attn
    record.write_text("{")
    tune()
    assert len(runs) == 2

    record.unlink()
    monkeypatch.setattr(records.Disturbance, "happened", lambda _: True)
    assert tune().disturbed
    assert not record.exists()
    monkeypatch.setattr(threads, "thread_counts", lambda: [2, 1])
    assert (tune(None, True).threads, len(runs)) == (2, 3)
    model.close()
