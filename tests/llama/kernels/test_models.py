import json
import os
import subprocess
import sys
from pathlib import Path

from foredraft.llama.kernels import VARIANT_VARIABLE


def run_batches(model, variant, *flags):
    command = [sys.executable, Path(__file__).with_name("batches.py"), model, *flags]
    # Waiting threads sleep, in case the machine has no core to spare.
    environment = {**os.environ, VARIANT_VARIABLE: variant, "OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_real_models_logits_do_not_depend_on_the_batch(small_model, variant):
    outcome = run_batches(small_model, variant)
    assert outcome == {"kernels": variant, "changed": [], "promised": True}


def test_the_stock_kernels_fail_the_same_comparison(small_model):
    outcome = run_batches(small_model, "no such variant")
    assert outcome["kernels"] == "stock"
    assert outcome["changed"]
    assert not outcome["promised"]
