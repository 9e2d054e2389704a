import os
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, foredraft.llama
print(ctypes.CDLL("llama_cpp/lib/libggml-cuda.so").origin())
"""


def compile_library(file, source, *linked):
    file.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{file.name}", "-xc", "-", "-xnone"]
    subprocess.run([*command, *linked, "-o", file], input=source, text=True, check=True)
    return file


@pytest.mark.skipif(sys.platform != "linux", reason="test_windows.py has the case of Windows")
@pytest.mark.parametrize(("folder", "major"), [("cublas", 12), ("cu13", 13)])
def test_cudas_libraries_come_from_the_system_or_else_from_the_wheels(tmp_path, folder, major):
    """The libraries are stand-ins, in the places that NVIDIA's wheels give theirs."""
    name = f"libcublas.so.{major}0"
    for number, place in enumerate((f"nvidia/{folder}/lib", "system")):
        cublas = compile_library(tmp_path / place / name, f"int place() {{ return {number}; }}")
    source = "int place(); int origin() { return place(); }"
    compile_library(tmp_path / "llama_cpp/lib/libggml-cuda.so", source, cublas)
    (tmp_path / "llama_cpp/__init__.py").touch()
    for number, searched in enumerate(("elsewhere", "system")):
        environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path / searched)}
        said = subprocess.check_output(
            [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment
        )
        assert int(said) == number
