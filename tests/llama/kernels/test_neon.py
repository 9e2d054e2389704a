import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.llama.kernels import build
from tests.llama.kernels.arrays import GRAPH_TESTS
from tests.llama.kernels.emulation import EMULATOR_VARIABLE, VARIANTS_VARIABLE

HERE = Path(__file__).parent
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# The variants differ in their matmuls alone, and emulation is slow.
QUICK = "(i8mm or odd_shapes or saturate) and not (19 or tail or long or any_threads or keep_their)"


@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason=f"needs {COMPILER} and {EMULATOR}",
)
def test_the_neon_kernels_pass_the_graph_tests_under_emulation(library_path, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", COMPILER)
    units = build.compilation_units(build.VARIANT_FLAGS["aarch64"])
    units = [unit for unit in units if unit[0].name != "device.c"]
    units.append((HERE / "emulated.c", [f"-I{build.SOURCES}"]))
    objects, program = build.compile_units(units, tmp_path, ["-Os"]), tmp_path / "emulated"
    subprocess.run([COMPILER, "-static", *objects, "-lm", "-pthread", "-o", program], check=True)
    environment = os.environ | {
        EMULATOR_VARIABLE: f"{EMULATOR} -cpu max {program}",
        VARIANTS_VARIABLE: "neon-i8mm neon-dotprod",
    }
    files = [HERE / f"test_{name}.py" for name in GRAPH_TESTS]
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", QUICK, *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 250
