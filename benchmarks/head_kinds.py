"""What each kind of head costs in a step and in a prompt, at the shapes of published ones.

    python -m benchmarks.head_kinds FOLDER [KIND ...]

The heads and their one-layer target have random weights, and are written to FOLDER if they are not
there. So no draft is accepted, and only the costs mean anything. Times are medians.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from unittest.mock import patch

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quantize

from foredraft.contracts.gguf_header import read_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.loading.engine import load_engine
from tests.support.real_shapes import ShapedFile, qwen3_coder_dflash

WIDTH, TOKENS, PROMPT = 2048, 151936, 512


def target():
    model = ShapedFile("qwen3", 1, WIDTH, TOKENS, 4096, Type.Q8_0)
    model.metadata["feed_forward_length"] = 256
    model.set_heads(2, 1, 128)
    model.add_ends(tied=True)
    model.add("blk.0.", attn_norm=WIDTH, ffn_norm=WIDTH)
    model.add_attention("blk.0.", 2, 1, 128)
    model.add_feed_forward("blk.0.", 256)
    return model


def eagle3():
    head = ShapedFile("eagle3", 1, WIDTH, TOKENS, 4096, Type.Q8_0)
    head.set_heads(32, 4, 128)
    head.metadata |= {"target_layers": [0] * 3, "target_hidden_size": WIDTH}
    head.metadata["feed_forward_length"] = 6144
    head.add(fc=(WIDTH, 3 * WIDTH), output=(32000, WIDTH), output_norm=WIDTH)
    head.put("d2t", (32000,), Type.I64)
    head.add("blk.0.", attn_norm=WIDTH, attn_norm_2=WIDTH, ffn_norm=WIDTH)
    head.add("blk.0.", attn_q=(4096, 2 * WIDTH), attn_output=(WIDTH, 4096))
    head.add("blk.0.", attn_k=(512, 2 * WIDTH), attn_v=(512, 2 * WIDTH))
    head.add_feed_forward("blk.0.", 6144)
    return head


def dflash():
    head = qwen3_coder_dflash()
    head.metadata["target_layers"] = [0] * 5
    return head


def dspark():
    head = dflash()
    head.add(markov_w1=(TOKENS, 256), markov_w2=(TOKENS, 256))
    return head


def dflash2():
    head = dflash()
    head.metadata |= {"selector_rank": 256, "selector_top_k": 16}
    head.metadata |= {"conv_kernel_size": 2, "conv_group_size": 16}
    head.add(selector_predecessor=(TOKENS, 256), selector_successor=(TOKENS, 256))
    head.add(selector_hidden=(256, WIDTH))
    for layer in range(head.metadata["block_count"]):
        for part in (f"blk.{layer}.attn_conv", f"blk.{layer}.ffn_conv"):
            head.put(f"{part}_base", (2, 2, WIDTH), Type.F32)
            head.put(f"{part}_proj.weight", (WIDTH // 4, WIDTH))
    return head


HEADS = {shape.__name__: shape for shape in (eagle3, dflash, dspark, dflash2)}


def written(shape, folder):
    path = folder / f"{shape.__name__}.gguf"
    if path.exists():
        return path
    values = np.random.default_rng(0).normal(0, 0.03, (4096, 32)).astype(np.float32)
    blocks, pick = quantize(values, Type.Q8_0), np.random.default_rng(1).integers
    with shape().write(path).open("r+b") as file:
        for tensor in read_header(path).tensors.values():
            file.seek(tensor.offset)
            if tensor.ggml_type == Type.Q8_0:
                file.write(blocks[pick(len(blocks), size=tensor.size // blocks.shape[1])])
            elif tensor.ggml_type == Type.I64:
                file.write(np.arange(tensor.size // 8))
            else:
                file.write(np.ones(tensor.size // 4, np.float32))
    return path


def measure(kind, folder, threads, lengths):
    main, head = written(target, folder), written(HEADS[kind], folder)
    options = {"threads": threads, "ctx_size": 2048, "flash_attn": True, "parallel": 1}
    recipe = Recipe(model_name="m", checkpoints={"main": str(main)}, recipe_options=options)
    engine = load_engine(ModelSpec(recipe, main, head, tuning_folder=folder))
    calls, steps, prompts = [], defaultdict(list), []

    def timed(call):
        def run(context, batch):
            started = time.perf_counter()
            status = call(context, batch)
            if context != engine.kv_cache.runner.native:
                calls.append((batch.n_tokens, time.perf_counter() - started))
            return status

        return patch.object(llama_cpp, call.__name__, run)

    with timed(llama_cpp.llama_decode), timed(llama_cpp.llama_encode):
        for length in lengths * 2:
            config = SpeculativeConfig(
                spec_type=f"draft-{kind}", schedule="fixed", draft_max=length
            )
            prompt = tuple(range(300, 300 + PROMPT))
            sampling = SamplingConfig(temperature=0)
            fields = {"ignore_eos": True, "cache_prompt": False}
            engine.submit(GenerationRequest("r", prompt, sampling, config, length + 12, **fields))
            while engine.busy:
                calls.clear()
                engine.step()
                if long := [seconds for rows, seconds in calls if rows > 32]:
                    prompts.append(sum(long) / PROMPT)
                elif calls:
                    steps[length].append([seconds for _, seconds in calls])
    engine.close()
    for length, own in steps.items():
        whole = [step for step in own if len(step) == len(own[0])]
        passes = " + ".join(f"{1e3 * median(each):.1f}" for each in zip(*whole, strict=True))
        total = 1e3 * median(map(sum, whole))
        print(f"| {kind} | {length} | {passes} | {total:.1f} | {1e3 * median(prompts):.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", default=list(HEADS))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    print("| Head | Draft tokens | Passes, ms | Step, ms | Prompt token, ms |\n" + "|---" * 5 + "|")
    for kind in options.kinds:
        measure(kind, options.folder, options.threads, (3, 7))


if __name__ == "__main__":
    main()
