"""Fuzzes the disk cache's reader with atheris: a file is read whole and right, or refused.

python -m tests.fuzz.fuzz_disk_cache -max_total_time=60
"""

import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["foredraft.kv_cache"]):
    from foredraft.kv_cache.block_file import UnreadableError, name_of, read_block, write_block
    from foredraft.kv_cache.prefix_index import BlockKind, KvBlock

IDENTITY = b"i" * 16
STATES = (np.arange(40, dtype=np.uint8), np.empty(0, np.uint8))
SAMPLE = KvBlock(BlockKind.CHECKPOINT, b"p" * 16, bytes(24), 131, 40)


def check(path, sound, data):
    provider, damaged = atheris.FuzzedDataProvider(data), bytearray(sound)
    while provider.remaining_bytes():
        at, cut = provider.ConsumeIntInRange(0, len(damaged)), provider.ConsumeIntInRange(0, 8)
        damaged[at : at + cut] = provider.ConsumeBytes(cut if provider.ConsumeBool() else 2)
    path.write_bytes(damaged)
    try:
        read_block(path, with_states=False)
        _, block = read_block(path, with_states=True)
    except UnreadableError:
        assert damaged != sound
    else:
        assert damaged == sound and bytes(block.states[0]) == bytes(STATES[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_block(Path(folder), IDENTITY, SAMPLE, STATES)
        file = Path(folder) / name_of(SAMPLE)
        original = file.read_bytes()
        atheris.Setup(sys.argv, lambda data: check(file, original, data))
        atheris.Fuzz()
