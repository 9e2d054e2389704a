"""The command doctor."""

import json
import platform
import shutil
from importlib.metadata import version
from typing import Annotated, Any

import typer

from foredraft.children.child import run_in_child
from foredraft.cli.models import print_columns
from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.files import default_home
from foredraft.platform import gpus, limits, memory

Facts = dict[str, Any]

_PARTS = {"images": "images", "rpc": "RPC"}


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also compare each device's results with the CPU's.")
    ] = False,
) -> None:
    """Say what was found, which back end and kernels will run, and how to get faster ones."""
    facts = _gather()
    if verify and facts["llama_cpp"]:
        facts["verified"] = {name: _verify(name) for name in facts["llama_cpp"]["device_names"]}
    facts["advice"] = advise(facts)
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
    else:
        print_columns(_rows(facts))
        for sentence in facts["advice"] or ["Nothing here calls for another build."]:
            typer.echo(f"\n{sentence}")
    if facts["llama_cpp"] is None or _failed_devices(facts):
        raise typer.Exit(1)


def _verify(device: str) -> Facts:
    try:
        verdict = run_in_child(f"tested {device}", "foredraft.llama.verify:verify_device", device)
    except ForedraftError as error:
        return {"right": [], "wrong": [], "unsupported": [], "fault": str(error)}
    wrong = ", ".join(verdict["wrong"])
    return {**verdict, "fault": f"{device} gives wrong results for {wrong}." if wrong else None}


def _failed_devices(facts: Facts) -> dict[str, str]:
    return {
        name: each["fault"] for name, each in facts.get("verified", {}).items() if each["fault"]
    }


def _summary(verdict: Facts) -> str:
    if verdict["fault"]:
        return "failed"
    lacking = ", ".join(verdict["unsupported"])
    return f"{len(verdict['right'])} checks passed" + (f"; it lacks {lacking}" if lacking else "")


def _gather() -> Facts:
    import numpy as np

    build, fault = None, None
    try:
        build = run_in_child("started llama.cpp", "foredraft.llama.devices:build_info")
    except ForedraftError as error:
        fault = str(error)
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    home = default_home().absolute()
    existing = next(folder for folder in (home, *home.parents) if folder.exists())
    return {
        "foredraft": version("foredraft"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": limits.usable_cores(),
        "has_avx2": bool({"AVX2", "X86_V3"} & {*simd.get("baseline", ()), *simd.get("found", ())}),
        "free_memory_bytes": memory.available_memory(),
        "gpu_backend": gpus.gpu_backend_hint(),
        "home": str(home),
        "free_disk_bytes": shutil.disk_usage(existing).free,
        "llama_cpp": build,
        "fault": fault,
    }


def advise(facts: Facts) -> list[str]:
    build, gpu = facts["llama_cpp"], facts["gpu_backend"]
    command = gpus.compile_command()
    if build is None:
        return [f"{facts['fault']} Compile llama.cpp for this machine with `{command}`."]
    advice = [
        f"{fault} Compile llama.cpp for this machine with `{command}`."
        if name == "CPU"
        else f"{fault} Update its driver, or name another `device` in your recipes."
        for name, fault in _failed_devices(facts).items()
    ]
    if gpu and not build["accelerators"]:
        advice.append(
            f"A GPU sits unused, since llama.cpp finds none that it can drive. Check its driver, "
            f"and run `{gpus.compile_command(gpu)}`."
        )
    if facts["has_avx2"] and "AVX2" not in build["cpu_features"]:
        advice.append(
            "This CPU has AVX2, and this build of llama.cpp does not use it, so layers and "
            f"experts on the CPU run slowly. `{command}` compiles it for this CPU."
        )
    if reason := build["kernels_reason"]:
        advice.append(
            f"Foredraft's CPU kernels are off ({reason}), so checking drafts on a CPU costs more."
        )
    if not build["images"]:
        advice.append(f"This build cannot read images. `{command}` compiles one that can.")
    return advice


def _rows(facts: Facts) -> list[tuple[str, str]]:
    rows = [
        ("Foredraft", f"{facts['foredraft']}, on Python {facts['python']}, {facts['system']}"),
        ("Machine", f"{facts['cores']} cores, {facts['free_memory_bytes'] / 1e9:.1f} GB free"),
        ("Home", f"{facts['home']}, {facts['free_disk_bytes'] / 1e9:.1f} GB free"),
    ]
    if (build := facts["llama_cpp"]) is None:
        return [*rows, ("llama.cpp", "does not start")]
    parts = [f"{'with' if build[key] else 'no'} {name}" for key, name in _PARTS.items()]
    chosen = f" ({build['cpu_variant']}, chosen at run time)" if build["cpu_variant"] else ""
    return [
        *rows,
        ("llama.cpp", f"llama-cpp-python {build['version']}, {', '.join(parts)}"),
        ("Its CPU code", (" ".join(build["cpu_features"]) or "no vector instructions") + chosen),
        *(("Device", device) for device in build["devices"]),
        ("Models run on", ", ".join(build["accelerators"]) or "CPU"),
        ("CPU kernels", build["kernels"]),
        *((f"Test of {name}", _summary(each)) for name, each in facts.get("verified", {}).items()),
    ]
