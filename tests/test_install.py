"""The install script with a real pip and a new environment, against indexes on loopback.

The bindings and the project are stand-ins that say how they were built.
"""

import functools
import http.server
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest

from foredraft.llama.kernels import build
from scripts import install

VERSION = install.requirement().partition("==")[2]
BINDINGS = f"llama_cpp_python-{VERSION}"
HEADERS = ("include/ggml.h", "src/ggml-impl.h")
BACKEND = """
import pathlib, shutil
def build_wheel(folder, *_, **__):
    (wheel,) = pathlib.Path().glob("*.whl")
    print("[1/4] Building C object", "[2/4] Building C object", "[4/4] Linking", sep="\\n")
    return pathlib.Path(shutil.copy(wheel, folder)).name
build_editable = build_wheel
"""
PYPROJECT = f"""# "{install.requirement()}"
[build-system]
requires = []
build-backend = "hatch_build"
backend-path = ["."]
"""


def wheel(stem, files):
    name, version = stem.split("-")
    files |= {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{stem}-py3-none-any.whl", data.getvalue()


def bindings(origin, first_pass="pass"):
    module = f"import os, signal\nORIGIN = {origin!r}\ndef compute(): {first_pass}\n"
    return wheel(BINDINGS, {"llama_cpp.py": module})


def source_tree(built):
    return dict(
        [built, ("pyproject.toml", PYPROJECT.encode()), ("hatch_build.py", BACKEND.encode())]
    )


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def copy_scripts(folder):
    shutil.copytree(Path(install.__file__).parent, folder / "scripts")


def fake_driver(folder, version, *capabilities):
    """An nvidia-smi that answers as the real one does. Returns the folder that it is in."""
    listed = " ".join(("compute_cap", *capabilities))
    header = f"| NVIDIA-SMI 580.65.06    Driver Version: 580.65.06    CUDA Version: {version} |"
    script = f'#!/bin/sh\nif [ $# = 0 ]; then echo "{header}"; else printf "%s\\n" {listed}; fi\n'
    write(folder, {"nvidia-smi": script.encode()})
    (folder / "nvidia-smi").chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """`simple` has the source. `empty` has no prebuilt wheel, and each other folder has one."""
    folder = tmp_path_factory.mktemp("index")
    write(folder / "good/cpu/llama-cpp-python", dict([bindings("prebuilt")]))
    unfit = bindings("prebuilt", "raise OSError('libcudart.so.12 is missing')")
    write(folder / "broken/cpu/llama-cpp-python", dict([unfit]))
    too_new = bindings("prebuilt", "os.kill(os.getpid(), signal.SIGILL)")
    write(folder / "too-new/cpu/llama-cpp-python", dict([too_new]))
    needs_cublas = bindings("prebuilt", "import nvidia.cublas")
    write(folder / "good/cu125/llama-cpp-python", dict([needs_cublas]))
    toolkit = wheel("cuda_toolkit-12.5.1", {"nvidia/cublas/__init__.py": ""})
    write(folder / "simple/cuda-toolkit", dict([toolkit]))
    write(source := folder / "simple/llama-cpp-python", {})
    files = source_tree(bindings("compiled"))
    files |= {
        f"vendor/llama.cpp/ggml/{name}": b""
        for name in (*HEADERS, "../../../out.h", "../tests/a.h")
    }
    with tarfile.open(source / f"{BINDINGS}.tar.gz", "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{BINDINGS}/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The tests share it, since making its environment takes seconds."""
    folder = tmp_path_factory.mktemp("checkout")
    main = "import sys, llama_cpp; print('serving on', llama_cpp.ORIGIN, *sys.argv[1:])"
    verify = "import llama_cpp\ndef verify_device(name): llama_cpp.compute()"
    modules = {"foredraft/cli/main.py": main, "foredraft/llama/verify.py": verify}
    write(folder, source_tree(wheel("foredraft-1", modules)))
    copy_scripts(folder)
    return folder


@pytest.fixture
def run(checkout, index, tmp_path):
    """Installs and serves. Returns where the bindings came from, and the script's messages."""
    script, state = checkout / "scripts/install.py", checkout / ".venv" / install.STATE.name
    if state.exists():
        state.write_text(json.dumps(json.loads(state.read_text()) | {"llama": ""}))

    def run(prebuilt, *flags, path=os.defpath):
        environment = {
            "PATH": path,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{index}/simple",
            "FOREDRAFT_WHEEL_INDEX": f"{index}/{prebuilt}",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        command = [sys.executable, script, "--backend=cpu", *flags, "--serve", "--port", "9"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        origin, _, arguments = done.stdout.rpartition("serving on ")[2].partition(" ")
        assert arguments == "serve --port 9\n"
        return origin, done.stderr

    return run


def test_a_prebuilt_wheel_is_taken_once_and_the_test_tools_compile(run, tmp_path):
    origin, said = run("good")
    assert (origin, "compiling" in said) == ("prebuilt", False)
    assert run("empty") == ("prebuilt", "")
    assert run("good", "--test-tools")[0] == "compiled"
    (tree,) = tmp_path.glob("cache/foredraft/wheels/*-source")
    assert {path.relative_to(tree / "ggml").as_posix() for path in tree.rglob("*.h")} == {*HEADERS}
    assert run("good") == ("compiled", "")


@pytest.mark.slow
def test_the_source_is_fetched_in_a_clone_that_was_never_installed(index, tmp_path):
    copy_scripts(tmp_path)
    environment = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"{index}/simple",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    code = f"import install; print(install.fetch_source({VERSION!r}), end='')"
    command = [sys.executable, "-c", code]
    tree = subprocess.check_output(command, cwd=tmp_path / "scripts", env=environment, text=True)
    assert Path(tree, "ggml", HEADERS[0]).exists()


@pytest.mark.parametrize(
    ("prebuilt", "cause"),
    [
        ("empty", "got no prebuilt"),
        ("broken", "libcudart.so.12 is missing"),
        ("too-new", "instructions that this CPU lacks"),
    ],
)
def test_without_a_wheel_that_starts_it_says_why_and_compiles_with_progress(run, prebuilt, cause):
    origin, said = run(prebuilt)
    assert origin == "compiled"
    for words in (cause, "llama.cpp: 25%", "llama.cpp: 50%", "llama.cpp: 100%"):
        assert words in said


@pytest.mark.parametrize(
    ("driver", "cards", "folder", "compiler"),
    [
        ("12.8", ["8.6"], "cu125", None),
        ("13.1", ["12.0"], "cu130", ">=13,<13.2"),
        ("13.0", ["8.9", "6.1"], "cu125", None),
        ("12.0", ["7.5"], "cu118", None),
        ("11.4", [], None, None),
        ("N/A", [], None, None),
    ],
)
def test_cuda_is_the_newest_that_the_driver_and_every_card_run(
    tmp_path, monkeypatch, driver, cards, folder, compiler
):
    monkeypatch.setattr(install, "tool_path", lambda: str(fake_driver(tmp_path, driver, *cards)))
    monkeypatch.setattr(install, "backends_for_devices", lambda _: ["cuda"])
    assert install.prebuilt_folder("cuda") == folder
    fetched = install.fetched_compiler("cuda")
    assert (fetched and fetched.partition("]")[2]) == compiler
    assert install.detect_backend() == ("cuda" if compiler else "cpu")


@pytest.mark.slow
def test_a_driver_without_a_toolkit_gets_the_cuda_wheel_and_its_runtime(run, tmp_path):
    if install.cuda_wheels.runtime_requirement((12, 5)) is None:
        pytest.skip("this system has CUDA 12")
    path = f"{fake_driver(tmp_path / 'driver', '12.8', '8.6')}:{os.defpath}"
    origin, said = run("good", "--backend=cuda", path=path)
    assert (origin, "NVIDIA's wheels" in said) == ("prebuilt", True)


def test_a_compiler_that_comes_later_is_tried_until_the_kernels_are_built(tmp_path, monkeypatch):
    state, installs = {}, []
    assert build.LIBRARY.resolve().parent == install.KERNELS
    monkeypatch.setattr(install, "KERNELS", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)

    def pip(*_):
        installs.append(True)
        if (tmp_path / "cc").exists():
            (tmp_path / build.LIBRARY.name).touch()

    def installs_again():
        installs.clear()
        install.install_project(state, test_tools=False)
        return bool(installs)

    monkeypatch.setattr(install, "pip", pip)
    assert [installs_again(), installs_again()] == [True, False]
    (tmp_path / "cc").touch(0o755)
    assert [installs_again(), installs_again()] == [True, False]
    (tmp_path / "cc").unlink()
    assert not installs_again()


def test_the_start_test_passes_on_the_installed_build():
    subprocess.run([sys.executable, "-c", install.START_TEST], check=True)


def test_an_x86_cpu_without_avx2_gets_no_prebuilt_wheel(monkeypatch):
    monkeypatch.setattr(install, "cpu_features", lambda: "avx flags sse2")
    assert install.prebuilt_folder("cpu") is None
