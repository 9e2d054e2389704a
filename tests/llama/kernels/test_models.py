import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.llama.kernels import VARIANT_VARIABLE
from tests.support.tiny_models import ARCHITECTURES, tiny_model


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return [
        tiny_model(architecture).write(folder / f"{architecture}-{kind}.gguf", kind == "Q8_0")
        for architecture in ARCHITECTURES
        for kind in ("Q8_0", "F32")
    ]


def run_batches(variant, mode, *models):
    command = [sys.executable, Path(__file__).with_name("batches.py"), mode, *models]
    # Waiting threads sleep, in case the machine has no core to spare.
    environment = {**os.environ, VARIANT_VARIABLE: variant, "OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_real_models_logits_do_not_depend_on_the_batch(small_model, variant):
    outcome = run_batches(variant, "default", small_model)
    assert outcome == {"kernels": variant, "changed": {}, "promised": True}


def test_a_real_mixture_of_experts_is_invariant_by_default(moe_model, library):
    outcome = run_batches(library.variants()[0], "default", moe_model)
    assert outcome == {"kernels": library.variants()[0], "changed": {}, "promised": True}


def test_no_architectures_logits_depend_on_the_batch(tiny_models, variant):
    outcome = run_batches(variant, "default", *tiny_models)
    assert outcome == {"kernels": variant, "changed": {}, "promised": True}


def test_the_stock_kernels_fail_the_same_comparison(tiny_models):
    outcome = run_batches("no such variant", "default", *tiny_models)
    assert outcome["kernels"] == "stock"
    assert outcome["changed"]
    assert not outcome["promised"]
