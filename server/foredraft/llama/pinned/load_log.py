"""Reads where tensors and buffers go from llama.cpp's log, the only account that it gives in C.

In a dry run most of its lines for buffers say zero, so these come from its lines for tensors and
layers. A place is the name of a device or of a buffer type. Sizes are logged to 0.01 MiB.
"""

import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from foredraft.llama.pinned import facts

CPU = "CPU"
# The number of the tensor in hand, and the total.
QUANTIZED_TENSOR = re.compile(r"\[ *(\d+)/ *(\d+)\]")

_LAYER = re.compile(r"load_tensors: layer +\d+ assigned to device (.+), is_swa")
_TENSOR = re.compile(r"create_tensor: loading tensor (.+)")
_UNUSED = re.compile(r"model has unused tensor (\S+)")
_MOVED = re.compile(r"tensor (\S+) .* buffer type overridden to (.+)")

_WIDTHS = re.compile(r"print_info: n_embd_([kv])_gqa += \[(.+)\]")
_NO_FLASH_ATTN = re.compile(r"llama_context: flash_attn += disabled")
_CACHE_LAYER = re.compile(r"llama_\w+[:,] layer +(\d+): (?:dev = (.+)|sharing with)")
_KV_CACHE = re.compile(r"llama_kv_cache: size = .* K (\S+) +([\d.]+) MiB, V (\S+) +([\d.]+) MiB")
_STATES = re.compile(r"llama_\w+: size = +([\d.]+) MiB")
_COMPRESSOR = re.compile(r".* state = (\d+) x (\d+), streams = (\d+), rs_seq = (\d+)")
_ROTATION = re.compile(r"llama_kv_cache: n_rot_[kv] = (\d+)")
_COMPUTE = re.compile(r"sched_reserve: +(.+) compute buffer size = +([\d.]+) MiB")
_EXPERT_CACHE = re.compile(r"[\w:]+: +(.+) MoE cache size = +([\d.]+) MiB")


def weights(log: Iterable[str], in_file: Container[str]) -> list[tuple[str, str]]:
    """Each tensor that a model loaded, and its place. Tied embeddings are there twice."""
    layers: list[str] = []
    loaded: list[tuple[str, str]] = []
    seen: set[str] = set()
    for line in log:
        if found := _LAYER.match(line):
            layers.append(found[1])
        elif layers and (found := _TENSOR.match(line)) and (name := found[1]) in in_file:
            kind = name.rpartition(".")[0]
            if kind in facts.INPUT_TENSORS and name not in seen:
                place = CPU
            elif number := re.search(r"\.(\d+)\.", name):
                place = layers[min(int(number[1]), len(layers) - 1)]
            else:
                place = layers[0 if kind in facts.FIRST_LAYER_TENSORS else -1]
            # The layers share their RoPE factors.
            if name not in seen or kind in facts.INPUT_TENSORS:
                loaded.append((name, place))
            seen.add(name)
        elif (found := _UNUSED.match(line)) and loaded and found[1] == loaded[-1][0]:
            loaded.pop()
        elif (found := _MOVED.match(line)) and found[1] == loaded[-1][0]:
            loaded[-1] = found[1], found[2]
    return loaded


def cache_bytes(log: Iterable[str], overheads: Mapping[str, float]) -> Counter[str]:
    """By place, from a model's log and then its context's. Each cache logs its layers' devices,
    and then only its whole size. `overheads` multiply the CPU's F16 keys ("k") and values ("v").
    """
    sizes: Counter[str] = Counter()
    # Of the keys and of the values in each layer, where the layers differ.
    widths: dict[str, list[int]] = {}
    # By layer. None stands for one that is another context's.
    places: dict[int, str | None] = {}
    cached = places

    def divide(size: float, by_layer: Sequence[int] | None = None, on_cpu: float = 1) -> None:
        shares = {layer: by_layer[layer] if by_layer else 1 for layer in cached}
        for layer, place in cached.items():
            if place and shares[layer]:
                taken = size * on_cpu if place == CPU else size
                sizes[place] += round(taken * shares[layer] / sum(shares.values()))

    for line in log:
        if found := _WIDTHS.match(line):
            widths[found[1]] = [int(width) for width in found[2].split(",")]
        elif _NO_FLASH_ATTN.match(line):
            # Every layer's values are then padded to the widest.
            widths.pop("v", None)
        elif found := _CACHE_LAYER.match(line):
            places[int(found[1])] = found[2]
        elif found := _KV_CACHE.match(line):
            cached, places = places, {}
            for role, (kind, size) in {"k": found.group(1, 2), "v": found.group(3, 4)}.items():
                divide(_bytes(size), widths.get(role), overheads[role] if kind == "(f16):" else 1)
        elif found := _STATES.match(line):
            cached, places = places, {}
            divide(_bytes(found[1]))
        elif found := _COMPRESSOR.match(line):
            # DeepSeek 4 keeps values and scores, in floats, once more for each snapshot.
            *shape, snapshots = map(int, found.groups())
            cached, places = places, {}
            divide(2 * 4 * math.prod(shape) * (1 + snapshots) * len(cached))
        elif found := _ROTATION.match(line):
            divide(4 * int(found[1]) ** 2 * len(cached))
    return sizes


def compute_bytes(log: Iterable[str]) -> Counter[str]:
    """Of a context, by place."""
    return _by_place(_COMPUTE, log)


def expert_cache_bytes(log: Iterable[str]) -> Counter[str]:
    return _by_place(_EXPERT_CACHE, log)


def _by_place(line: re.Pattern[str], log: Iterable[str]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for found in filter(None, map(line.match, log)):
        sizes[found[1]] += _bytes(found[2])
    return sizes


def _bytes(mebibytes: str) -> int:
    return round(float(mebibytes) * 2**20)
