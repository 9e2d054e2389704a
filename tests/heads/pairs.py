"""Each kind of head with a target that it fits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.support.tiny_deepseek import deepseek_dspark_head, deepseek_model
from tests.support.tiny_heads import (
    add_mtp,
    assistant_head,
    block_head,
    dflash2_head,
    eagle3_head,
    lilicorr_head,
)
from tests.support.tiny_models import tiny_model


def target(architecture):
    """Block heads look several words back, so their targets keep to the circle a little longer."""
    if architecture == "deepseek4":
        return deepseek_model(wandering=0.62)
    return tiny_model(architecture, wandering=0.85)


@dataclass(frozen=True)
class Pair:
    kind: str
    architecture: str
    # Makes the separate file. None: the head is inside the main one.
    head: Callable | None

    def write(self, folder, quantized=True):
        """The paths of the main GGUF and of the head's own, if it has one."""
        main = target(self.architecture)
        if self.head is None:
            return add_mtp(main).write(folder / "main.gguf", quantized), None
        return main.write(folder / "main.gguf", quantized), self.head().write(
            folder / "head.gguf", quantized
        )


PAIRS = {
    "mtp-in-qwen35": Pair("draft-mtp", "qwen35", None),
    "mtp-beside-qwen3next": Pair(
        "draft-mtp", "qwen3next", lambda: add_mtp(target("qwen3next"), alone=True)
    ),
    "mtp-layers-in-mimo2": Pair("draft-mtp", "mimo2", None),
    "mtp-beside-gemma4": Pair("draft-mtp", "gemma4", assistant_head),
    "eagle3-llama": Pair("draft-eagle3", "llama", eagle3_head),
    "eagle3-qwen35": Pair("draft-eagle3", "qwen35", eagle3_head),
    "dflash-llama": Pair("draft-dflash", "llama", block_head),
    "dflash-qwen3next": Pair("draft-dflash", "qwen3next", block_head),
    "dflash2-qwen35": Pair("draft-dflash2", "qwen35", dflash2_head),
    "lilicorr-llama": Pair("draft-lilicorr", "llama", lilicorr_head),
    "dspark-qwen35": Pair("draft-dspark", "qwen35", partial(block_head, dspark=True)),
    "dspark-deepseek4": Pair("draft-dspark", "deepseek4", deepseek_dspark_head),
    "mtp-in-deepseek4": Pair("draft-mtp", "deepseek4", None),
    "dspark-with-bonus-anchor-qwen3moe": Pair(
        "draft-dspark",
        "qwen3moe",
        partial(block_head, dspark=True, from_anchor=False, confident=False),
    ),
}
