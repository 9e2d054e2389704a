"""Plans every bundled recipe on common GPUs, and prints the table of docs/devices.md.

    python -m benchmarks.placement [--fitter PATH/llama-fit-params] [RECIPE ...]

Nothing is run on a GPU. The models are sparse files of the real shapes, and the card is
tests/support/simulated_gpu.py. A second card is a ggml RPC server. With --fitter, llama.cpp's own
fitter gets the same files and cards, and the exit status is 1 if it fits a model that Foredraft
refuses.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.llama.devices import list_devices
from foredraft.loading.fit.planner import plan_load
from tests.support.real_shapes import SHAPES, write_shapes
from tests.support.rpc import GIB, rpc_servers
from tests.support.simulated_gpu import simulated_gpu

# The GiB free on each card and on the host. The last card shares the host's.
MACHINES = {
    "8 GB": ((8,), 64),
    "12 GB": ((12,), 64),
    "16 GB": ((16,), 64),
    "24 GB": ((24,), 64),
    "2x24 GB": ((24, 24), 64),
    "128 GB shared": ((120,), 120),
}
# The fitter weighs the CPU's work by them.
THREADS = 8


@contextmanager
def machine(label, host_gib=None):
    """Yields its devices, and the addresses of those that are RPC servers."""
    (*others, last), usual_host_gib = MACHINES[label]

    def stated(device):
        if device.kind == "cpu":
            return replace(device, free_bytes=(host_gib or usual_host_gib) * GIB)
        if "shared" in label:
            return replace(device, shared_bytes=device.free_bytes, uploads_experts=False)
        return device

    with simulated_gpu(last * GIB), rpc_servers(*(size * GIB for size in others)) as servers:
        present = list_devices(servers)
        yield [stated(d) for d in present if d.backend in ("RPC", "SIM", "CPU")], servers


def ours(spec, devices):
    try:
        placed = plan_load(spec, devices, tunes_flash_attn=False).placement
    except ModelLoadError as error:
        print(error, file=sys.stderr)
        return None
    cpu_layers = placed.layers - placed.gpu_layers
    parts = [cell(placed.context_size, cpu_layers, placed.cpu_moe_layers, placed.paged)]
    if placed.cpu_moe_layers:
        parts.append(f"U{placed.ubatch_size // 1024}" if placed.ubatch_size > 1024 else "")
        cache = sum(use.expert_cache_bytes for use in placed.devices)
        parts.append(f"C{cache / GIB:.1f}" if cache else "")
    return " ".join(filter(None, parts))


def theirs(fitter, spec, servers):
    """It fits the main model alone, and takes the host's memory to be unlimited."""
    options = spec.recipe.recipe_options
    flags = {
        "-m": spec.main_path,
        **({"--rpc": ",".join(servers)} if servers else {}),
        "-dev": ",".join([*(f"RPC{number}" for number in range(len(servers))), "SIM0"]),
        "--fit-ctx": 32768,
        **({"-c": options.ctx_size} if options.ctx_size else {}),
    }
    command = [fitter, *(str(word) for flag in flags.items() for word in flag)]
    result = subprocess.run(command, capture_output=True, text=True)
    found = re.search(r"-c (\d+) -ngl (-?\d+)", result.stdout)
    if result.returncode or not found:
        print(result.stderr[-400:], file=sys.stderr)
        return None
    shape = SHAPES[spec.recipe.model_name][0].metadata
    layers_left = shape["block_count"] + 1 - int(found[2]) if int(found[2]) >= 0 else 0
    spilled = result.stdout.count("=CPU")
    return cell(
        int(found[1]) or shape["context_length"], layers_left, spilled and spilled + layers_left
    )


def cell(context, cpu_layers, cpu_moe_layers, paged=False):
    parts = [f"{context // 1024}K", cpu_moe_layers and f"E{cpu_moe_layers}"]
    return " ".join(filter(None, [*parts, cpu_layers and f"L{cpu_layers}", paged and "paged"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(SHAPES))
    parser.add_argument("--fitter", type=Path)
    arguments = parser.parse_args()
    print(f"| Recipe | {' | '.join(MACHINES)} |\n|{'---|' * (len(MACHINES) + 1)}")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        catalog = Catalog(Path(folder))
        for name in arguments.recipes:
            recipe = catalog.resolve(name, [("--threads", [str(THREADS)])]).recipe
            spec = ModelSpec(recipe, *write_shapes(name, Path(folder)))
            cells = []
            for label in MACHINES:
                with machine(label) as (devices, servers):
                    own = ours(spec, devices)
                    peer = arguments.fitter and theirs(arguments.fitter, spec, servers)
                missed |= bool(peer and not own)
                beside = f" ({peer or 'refused'})" if arguments.fitter else ""
                cells.append((own or "refused") + beside)
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
