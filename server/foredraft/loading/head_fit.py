"""Checks that a trained head fits its target. llama.cpp aborts, or reads out of bounds, if not."""

from collections.abc import Callable
from dataclasses import dataclass

from foredraft.llama.contents import Contents
from foredraft.llama.heads.hidden_states import HIDDEN, AuxLayer, missing_layer
from foredraft.llama.heads.runner import mask_token, target_layers
from foredraft.llama.model import LlamaModel
from foredraft.llama.pinned.facts import MTP_ARCHITECTURES, SEVERAL_MTP_LAYERS
from foredraft.speculation.drafters.registry import ASSISTANT

_SHARED_CELL_KEYS = ("attention.key_length", "attention.key_length_swa")


@dataclass(frozen=True)
class HeadKind:
    name: str
    # Given the head and its target: the target's hidden states that it reads.
    aux_layers: Callable[[LlamaModel, LlamaModel], list[AuxLayer]]
    check: Callable[[Contents, LlamaModel, LlamaModel], str | None]
    # Whether its weights are MTP layers, which llama.cpp loads and runs only when asked.
    mtp: bool = False


def misfit(kind: HeadKind, contents: Contents, head: LlamaModel, target: LlamaModel) -> str | None:
    """Why the head cannot run on this target, if it cannot."""
    reason = kind.check(contents, head, target)
    if reason := reason or missing_layer(target, kind.aux_layers(head, target)):
        return reason
    if head.vocabulary.size != target.vocabulary.size:
        return (
            f"its vocabulary has {head.vocabulary.size} tokens, and the target's has "
            f"{target.vocabulary.size}"
        )
    if "d2t" in contents.tensor_bytes and "output.weight" not in contents.tensor_bytes:
        return "it has a reduced vocabulary, but no output layer for it"
    return None


def _other_width(expected: int, actual: int) -> str | None:
    if expected == actual:
        return None
    return f"it was made for a hidden size of {expected}, and the target's is {actual}"


def _mtp_misfit(contents: Contents, head: LlamaModel, target: LlamaModel) -> str | None:
    own, architecture = contents.architecture, target.vocabulary.architecture
    if own == ASSISTANT and architecture == "gemma4":
        for key in _SHARED_CELL_KEYS:
            expected = head.vocabulary.metadata(f"{own}.{key}")
            if expected != target.vocabulary.metadata(f"{architecture}.{key}"):
                return f"it reads the target's KV cache, and their {key} differ"
    elif own != architecture:
        return f"it is a {own} head, and the target is a {architecture} model"
    elif own not in MTP_ARCHITECTURES:
        return f"llama.cpp cannot run the MTP layers of a {own} model"
    elif (layers := head.all_layers - head.layers) > 1 and own not in SEVERAL_MTP_LAYERS:
        return f"it has {layers} MTP layers, and llama.cpp runs those of a {own} model with one"
    return _other_width(head.hidden_width, target.hidden_width)


def _eagle3_misfit(contents: Contents, head: LlamaModel, target: LlamaModel) -> str | None:
    if head.layers != 1:
        return f"it has {head.layers} layers, and llama.cpp runs EAGLE-3 with one"
    widths = [int(head.vocabulary.metadata("eagle3.target_hidden_size") or 0)]
    if not {"token_embd.weight", "output.weight"} <= contents.tensor_bytes.keys():
        widths.append(head.width)
    if target.layers in target_layers(head) and target.hidden_width != target.width:
        return _other_width(widths[0], target.hidden_width)
    return next(filter(None, (_other_width(width, target.width) for width in widths)), None)


def _block_misfit(contents: Contents, head: LlamaModel, target: LlamaModel) -> str | None:
    dspark = contents.is_dspark
    if not dspark and any(n.startswith(("selector_", "lilicorr")) for n in contents.tensor_bytes):
        return "it is a DFlash2 or LiliCorr head, and only DFlash and DSpark are supported"
    if not target_layers(head):
        return "it names no target_layers"
    if mask_token(head) is None:
        return "its vocabulary has no mask token"
    block = head.vocabulary.metadata("dflash.block_size")
    if (dspark and block is None) or int(block or 2) < 2:
        return "its block_size is missing, or below 2"
    return _other_width(head.width, target.width)


def _eagle3_layers(head: LlamaModel, target: LlamaModel) -> list[AuxLayer]:
    return [HIDDEN if layer == target.layers else layer for layer in target_layers(head)]


MTP = HeadKind("draft-mtp", lambda *_: [HIDDEN], _mtp_misfit, mtp=True)
EAGLE3 = HeadKind("draft-eagle3", _eagle3_layers, _eagle3_misfit)
DFLASH = HeadKind("draft-dflash", lambda head, _: [*target_layers(head)], _block_misfit)
DSPARK = HeadKind("draft-dspark", DFLASH.aux_layers, _block_misfit)
