"""Runs each coverage-guided fuzzer briefly. Its docstring says how to run it for longer."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("fuzz_*.py")))
def test_the_fuzzer_finds_no_fault(name, tmp_path):
    pytest.importorskip("atheris")
    flags = ["-max_total_time=15", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    # A child inherits pytest's peak memory, which libFuzzer would take for its own.
    flags += ["-rss_limit_mb=0", "-malloc_limit_mb=2048"]
    result = subprocess.run(
        [sys.executable, "-m", f"tests.fuzz.{name}", *flags],
        cwd=FOLDER.parents[1],
        capture_output=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "DONE" in result.stderr
