"""Builds for this machine's GPU, tests it, races llama-server, and writes one report. Stdlib only.

All that it installs comes from build/gpu-kit. With `--kit` it only fetches that folder, to be
carried to a machine with no network. It works in build/gpu-check, and leaves .venv alone.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import cuda_subset
import cuda_wheels
import install

KIT, WORK = install.ROOT / "build" / "gpu-kit", install.ROOT / "build" / "gpu-check"
PYTHON, MODEL = WORK / "venv" / "bin" / "python", WORK / "shaped.gguf"
VERSION = install.requirement().partition("==")[2]
SOURCE = KIT / f"source-{VERSION}.tar.xz"
# The bindings' own needs, those of the two builds, and those of the device tests.
TOOLS = (
    *("diskcache", "pip", "scikit-build-core", "hatchling", "pytest", "pytest-timeout"),
    "hypothesis",
    # One header that ggml includes, and that a toolkit made of wheels may lack.
    "nvidia-nvml-dev==13.0.*; sys_platform == 'linux'",
)
# Nothing that is checked here needs a second card or another type of cache. RPC stays, since a
# llama-server that was built beside Foredraft links to it.
FEWER_PARTS = (
    "-DGGML_CUDA_NCCL=OFF -DGGML_CUDA_FA_QUANTS=q8_0-q8_0 "
    "-DCMAKE_PROJECT_llama_cpp_INCLUDE=dist.cmake"
)
OFFLINE = ("--no-index", "--no-cache-dir", "--disable-pip-version-check")
SHOWN_LINES = 40


def packages() -> list[str]:
    project = tomllib.loads((install.ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [*(each for each in project["dependencies"] if each != install.requirement()), *TOOLS]


def fetch_kit(python_version: str) -> None:
    """For this system and kind of processor."""
    install.ensure_venv()
    KIT.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=KIT.parent) as scratch:
        kit = Path(scratch, "kit")
        wheels = ("--only-binary=:all:", f"--python-version={python_version}", f"--dest={kit}")
        install.pip("download", "--quiet", *wheels, *packages())
        # It only speeds up downloads, and the kit must be small.
        for wheel in kit.glob("hf_xet-*"):
            wheel.unlink()
        tree = install.unpack_source(VERSION, install.BUILT_SOURCE, Path(scratch, "source"))
        with tarfile.open(kit / SOURCE.name, "w:xz") as archive:
            archive.add(tree, "tree")
        shutil.rmtree(KIT, ignore_errors=True)
        kit.replace(KIT)
    size = sum(file.stat().st_size for file in KIT.iterdir())
    install.say(f"{KIT} holds {size / 2**20:.0f} MiB, for Python {python_version}.")


class Report:
    """It is written after each step, so a run that is stopped leaves what it has found."""

    def __init__(self, file: Path, seconds: float) -> None:
        self.file, self.passed = file, True
        self.deadline = time.monotonic() + seconds
        self.environment = os.environ | {"PYTHONUNBUFFERED": "1", "COLUMNS": "100"}
        for name in ("PYTHONPATH", "PIP_FIND_LINKS", "PIP_CONSTRAINT"):
            self.environment.pop(name, None)
        self.environment["FOREDRAFT_HOME"] = str(WORK / "home")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("")

    def say(self, text: str) -> None:
        print(text, flush=True)
        with self.file.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def step(self, title: str, *command: str | Path, shows: bool = True, **variables: str) -> bool:
        """Whether it passed. What it printed is reported if it `shows`, or else if it failed."""
        began, cpu_before = time.monotonic(), sum(os.times()[2:4])
        log = WORK / f"{title.lower().replace(' ', '-')}.log"
        outcome = self._run(command, log, self.environment | variables)
        wall, cpu = time.monotonic() - began, sum(os.times()[2:4]) - cpu_before
        self.say(f"\n## {title}: {outcome}\n\n{wall:.0f} s, and {cpu:.0f} s of processor time.")
        lines = log.read_text("utf-8", "replace").splitlines()
        if outcome != "passed" or shows:
            # A race prints each measurement as JSON, and then a summary.
            lines = [line for line in lines if outcome != "passed" or not line.startswith("{")]
            self.say("\n".join(["\n```", *lines[-SHOWN_LINES:], "```"]))
        self.passed &= outcome == "passed"
        return outcome == "passed"

    def _run(self, command: tuple[str | Path, ...], log: Path, environment: dict[str, str]) -> str:
        with log.open("w") as output:
            if (left := self.deadline - time.monotonic()) <= 0:
                return "not run, for lack of time"
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                command, cwd=install.ROOT, env=environment, start_new_session=True, **streams
            )
        try:
            return f"FAILED with status {process.returncode}" if process.wait(left) else "passed"
        except subprocess.TimeoutExpired:
            return "stopped, for lack of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def build(report: Report, backend: str, whole: bool) -> bool:
    """A finished llama.cpp is kept, and one that ran out of time goes on where it stopped."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", PYTHON.parents[1]], check=True)
    pip = (PYTHON, next(KIT.glob("pip-*.whl")) / "pip")
    tools = ("install", *OFFLINE, "--no-deps", *KIT.glob("*.whl"))
    if not report.step("Packages", *pip, *tools, shows=False):
        return False
    variables = {"PATH": install.tool_path()}
    if backend == "cuda":
        # Beside PyTorch, cuBLAS is often in a wheel and not in the toolkit.
        pythons = [Path(sys.executable), PYTHON]
        variables = cuda_wheels.build_variables(pythons, WORK / "lib", install.tool_path())
    report.environment |= variables
    if is_narrowed := backend == "cuda" and not whole:
        report.say(f"\n{cuda_subset.SUMMARY}")
    folder = WORK / (install.build_key(backend) + "-narrowed" * is_narrowed)
    if not any(folder.glob("*.whl")):
        if not (source := folder / "source").exists():
            shutil.unpack_archive(SOURCE, folder)
            shutil.copy(Path(__file__).with_name("dist.cmake"), folder / "tree")
            if is_narrowed:
                cuda_subset.narrow(folder / "tree/vendor/llama.cpp/ggml/src/ggml-cuda")
            (folder / "tree").replace(source)
        flags = f"{install.cmake_args(backend)} {FEWER_PARTS}"
        wheel = ("wheel", "--verbose", *OFFLINE, "--no-deps", "--no-build-isolation")
        places = (f"--config-settings=build-dir={folder / 'cmake'}", f"--wheel-dir={folder}")
        title = f"Compiling for {backend}"
        if not report.step(title, *pip, *wheel, *places, source, shows=False, CMAKE_ARGS=flags):
            return False
    else:
        report.say(f"\nllama.cpp was compiled for {backend} by an earlier run.")
    both = ("--no-deps", "--no-build-isolation", "--force-reinstall", *folder.glob("*.whl"), ".")
    return report.step(
        "Installing", *pip, "install", *OFFLINE, *both, shows=False, FOREDRAFT_REQUIRE_KERNELS="1"
    )


def ask(report: Report, module: str, expression: str) -> str:
    command = [PYTHON, "-c", f"from foredraft.{module} import *; print({expression}, end='')"]
    return subprocess.check_output(command, env=report.environment, text=True)


def check(report: Report, options: argparse.Namespace) -> None:
    module = (PYTHON, "-m")
    report.step("Operations", *module, "foredraft.cli.main", "doctor", "--verify")
    if "gpu" not in ask(report, "llama.devices", "[each.kind for each in list_devices()]"):
        report.say("\n**llama.cpp finds no GPU here, so nothing more was run.**")
        report.passed = False
        return
    pytest = (*module, "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider")
    report.step("Device tests", *pytest, "tests/loading/test_real_gpu.py")
    layers = "--layers=4" if options.quick else "--layers=8"
    if not report.step(
        "Shaped model", *module, "benchmarks.shaped_model", MODEL, layers, shows=False
    ):
        return
    threads = int(ask(report, "loading.measure.threads", "thread_counts()[0]"))
    (results := WORK / "race.jsonl").unlink(missing_ok=True)
    race = [*module, "benchmarks.race.gpu", MODEL, results, f"--threads={threads}"]
    race += ["--rounds=1", "--max-tokens=48", "--prompt-tokens=128"] if options.quick else []
    libraries = [
        ask(report, "llama.library", "folder()"),
        report.environment.get("LD_LIBRARY_PATH"),
    ]
    on_our_build = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))}
    if options.llama_server:
        # On other libraries it might find no GPU, and lose unfairly.
        report.step(
            "Peer devices", options.llama_server.resolve(), "--list-devices", **on_our_build
        )
        race += ["--llama-server", options.llama_server.resolve()]
    else:
        report.say("\n**No llama-server was given, so the race has Foredraft's speeds alone.**")
    report.step("Race", *race, **on_our_build)
    report.step("Results on 16 threads", *pytest, "tests/llama/kernels", "-k", "bits")
    counts = sorted({max(1, threads * quarters // 4) for quarters in (2, 3, 4)})
    timing = ["--busy", 0, max(1, threads // 4), "--threads", *counts, "--rounds=1", "--tokens=16"]
    timing += ['--options={"cpu_moe_layers": "all", "expert_cache_mb": 0}']
    report.step("Speed by threads", *module, "benchmarks.busy_cores", MODEL, *map(str, timing))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kit", nargs="?", const=platform.python_version(), metavar="PYTHON")
    parser.add_argument("--backend", default="", help="empty: that of this machine's GPU")
    parser.add_argument("--llama-server", type=Path, help="of the pinned llama.cpp, linked shared")
    parser.add_argument("--report", type=Path, default=WORK / "report.md")
    parser.add_argument("--seconds", type=float, default=580, help="after which it stops")
    parser.add_argument("--whole", action="store_true", help="compile all of CUDA's kernels")
    parser.add_argument("--quick", action="store_true", help="a rehearsal, too short to time")
    options = parser.parse_args()
    backend = install.ALIASES.get(options.backend, options.backend) or install.detect_backend()
    if sys.platform == "win32":
        sys.exit("foredraft: the GPU check needs Linux or macOS. Try `foredraft doctor --verify`.")
    if backend not in install.FLAGS:
        sys.exit(f"foredraft: BACKEND={backend} is not one of {', '.join(install.FLAGS)}.")
    if options.llama_server and not shutil.which(options.llama_server.resolve()):
        sys.exit(f"foredraft: {options.llama_server} is not a program.")
    if options.kit or not SOURCE.exists():
        try:
            fetch_kit(options.kit or platform.python_version())
        except subprocess.CalledProcessError:
            sys.exit(
                "foredraft: run `make gpu-kit` where there is a network, and bring its folder."
            )
    if options.kit:
        return
    if backend == "cpu" and not options.backend:
        sys.exit("foredraft: found no GPU that has its toolkit. Name its back end with BACKEND.")
    WORK.mkdir(parents=True, exist_ok=True)
    report = Report(options.report, options.seconds)
    report.say(f"# GPU check\n\n{platform.platform()}, {os.cpu_count()} logical cores.")
    report.say("The models have random weights, and the head's acceptance is built in.")
    # So that being stopped also stops the step.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if build(report, backend, options.whole):
            check(report, options)
    except (KeyboardInterrupt, subprocess.CalledProcessError) as error:
        report.say(f"\nIt ended early: {str(error) or 'it was stopped'}")
        report.passed = False
    MODEL.unlink(missing_ok=True)
    left = report.deadline - time.monotonic()
    verdict = "Every step passed" if report.passed else "**Not every step passed**"
    report.say(f"\n{verdict}, in {options.seconds - left:.0f} s.")
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
