"""Plans every bundled recipe on common GPUs, and prints the table of docs/devices.md.

    python -m benchmarks.placement [--fitter PATH/llama-fit-params] [RECIPE ...]

Nothing is run on a GPU. The models are sparse files of the real shapes, and each card is a ggml
RPC server that reports a card's memory. With --fitter, llama.cpp's own fitter gets the same files
and cards, and the exit status is 1 if it fits a model that Foredraft refuses.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.llama.devices import list_devices
from foredraft.loading.fit.planner import plan_load
from tests.support.real_shapes import SHAPES, write_shapes
from tests.support.rpc import GIB, rpc_servers

# The GiB free on each card and on the host. The last card shares the host's.
MACHINES = {
    "8 GB": ((8,), 64),
    "12 GB": ((12,), 64),
    "16 GB": ((16,), 64),
    "24 GB": ((24,), 64),
    "2x24 GB": ((24, 24), 64),
    "128 GB shared": ((120,), 120),
}


def machine(servers, host_gib, shared):
    def stated(device):
        if device.kind == "cpu":
            return replace(device, free_bytes=host_gib * GIB)
        return replace(device, shared_bytes=device.free_bytes * shared)

    return [stated(d) for d in list_devices(servers) if d.backend in ("RPC", "CPU")]


def ours(spec, devices):
    try:
        placed = plan_load(spec, devices, tunes_flash_attn=False).placement
    except ModelLoadError as error:
        print(error, file=sys.stderr)
        return None
    return cell(
        placed.context_size, placed.layers - placed.gpu_layers, placed.cpu_moe_layers, placed.paged
    )


def theirs(fitter, spec, servers):
    """It fits the main model alone, and takes the host's memory to be unlimited."""
    options = spec.recipe.recipe_options
    flags = {
        "-m": spec.main_path,
        "--rpc": ",".join(servers),
        "-b": options.batch_size or 512,
        "-ub": options.ubatch_size or 512,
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
            spec = ModelSpec(catalog.resolve(name).recipe, *write_shapes(name, Path(folder)))
            cells = []
            for label, (cards, host_gib) in MACHINES.items():
                with rpc_servers(*(size * GIB for size in cards)) as servers:
                    own = ours(spec, machine(servers, host_gib, "shared" in label))
                    peer = arguments.fitter and theirs(arguments.fitter, spec, servers)
                missed |= bool(peer and not own)
                beside = f" ({peer or 'refused'})" if arguments.fitter else ""
                cells.append((own or "refused") + beside)
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
