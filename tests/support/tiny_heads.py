"""Heads for the generated models, with weights that are set to predict them.

None of them looks at a token: each reads a word from the target's features, and names the word
that lies the right number of steps further round the circle. So a head that is given the features
of another position is wrong, and one that is given the right ones is right wherever its target
keeps to the circle. Random layers add a little of the head's whole cache to its logits.
"""

from itertools import pairwise

import numpy as np

from tests.support.tiny_models import (
    CONSTANT,
    CONTEXT,
    HEAD_WIDTH,
    HEADS,
    LAYERS,
    WIDTH,
    WORD,
    TinyFile,
    add_attention,
    add_feed_forward,
    gemma4_metadata,
    transformer_metadata,
    word_output,
)
from tests.support.tiny_vocabulary import SIZE, WORD_IDS

BLOCK = 4
AUX_LAYERS = [1, 2, 3]
_CANDIDATES = 3
_ONES = np.ones(WIDTH)
_TRUNK = tuple(f"blk.{layer}." for layer in range(LAYERS))


def _advance(steps):
    """Keeps the constant, moves the word on, and drops the context."""
    matrix = np.zeros((WIDTH, WIDTH))
    matrix[CONSTANT, CONSTANT] = 1
    matrix[WORD, WORD] = np.roll(np.eye(len(WORD_IDS)), steps, axis=0)
    return matrix


def _output(head, steps):
    output = word_output(steps)
    output[:, CONTEXT] = head.noise(SIZE, WIDTH // 2, scale=0.5)
    return output


def _fusion(head, steps, target_width=WIDTH):
    """Reads the word from the last auxiliary state, and noise from all of them."""
    matrix = head.writing(WIDTH, len(AUX_LAYERS) * target_width) / 2
    matrix[:, -WIDTH:] += _advance(steps)
    return matrix


# The first returns the hidden states of a pass's outputs, and the second those of all its rows.
_LAYERED = ("mimo2", "hy_v3")


def add_mtp(model, *, alone=False):
    """Gives a model MTP layers; with `alone`, takes its other layers away.

    The `_LAYERED` get four, which pass on a word that only the next of them reads rightly.
    """
    shifts = (5, -3, 8, 0) if model.architecture in _LAYERED else (0,)
    model.metadata |= {"block_count": LAYERS + len(shifts), "nextn_predict_layers": len(shifts)}
    if model.architecture == "mimo2":
        model.metadata["attention.sliding_window_pattern"] += [False] * len(shifts)
    for layer, (before, shift) in enumerate(pairwise((0, *shifts)), LAYERS):
        last, block = _TRUNK[-1], f"blk.{layer}."
        model.tensors |= {
            name.replace(last, block): tensor
            for name, tensor in model.tensors.items()
            if name.startswith(last)
        }
        model.add(
            f"{block}nextn.",
            eh_proj=np.hstack([model.writing(WIDTH, WIDTH), _advance(1 + shift - before)]),
            enorm=_ONES,
            hnorm=_ONES,
            shared_head_head=_output(model, 1 - shift),
        )
    if alone:
        model.tensors = {n: t for n, t in model.tensors.items() if not n.startswith(_TRUNK)}
    return model


def eagle3_head(target_width=WIDTH):
    """Its vocabulary is reduced to the last 64 tokens, and it borrows the target's embeddings."""
    head = TinyFile("eagle3", metadata=transformer_metadata(1))
    head.metadata |= {"target_layers": AUX_LAYERS, "target_hidden_size": target_width}
    head.metadata["norm_before_residual"] = True
    add_attention(head, 0, inputs=2 * WIDTH)
    add_feed_forward(head, 0)
    # The feed-forward layer moves the word on. Its gate sees only the constant, and so passes
    # the word through at a fixed gain, which outweighs the old word in the residual stream.
    gate = np.zeros((WIDTH, WIDTH))
    gate[:, CONSTANT] = 1
    head.add("blk.0.", attn_norm_2=_ONES, ffn_gate=gate, ffn_up=np.eye(WIDTH), ffn_down=_advance(1))
    head.add(fc=_fusion(head, 0, target_width), output_norm=_ONES, output=_output(head, 1)[-64:])
    head.tensors["d2t"] = np.arange(SIZE - 64, SIZE, dtype=np.int64)
    return head


def block_head(*, dspark=False, from_anchor=True, confident=True):
    """Each row of a block attends to the cell `BLOCK` positions before it, which holds features."""
    head = TinyFile("dflash", metadata=transformer_metadata(1))
    head.metadata |= {"target_layers": AUX_LAYERS, "block_size": BLOCK}
    add_attention(head, 0, normed=True)
    add_feed_forward(head, 0)
    # RoPE turns dimensions i and i + 32 together. A query that is turned back by `BLOCK`
    # positions beforehand lines up with the key from there.
    angles = BLOCK * 10000.0 ** (-np.arange(HEAD_WIDTH // 2) / (HEAD_WIDTH // 2))
    query, key = head.tensors["blk.0.attn_q.weight"], np.zeros((HEAD_WIDTH, WIDTH))
    query[:HEAD_WIDTH] = 0
    query[:HEAD_WIDTH, CONSTANT] = [*np.cos(angles), *-np.sin(angles)]
    key[: HEAD_WIDTH // 2, CONSTANT] = 1
    # The second attention head looks everywhere, and adds the noise.
    query[HEAD_WIDTH:] = 0
    mixing = head.writing(WIDTH, HEADS * HEAD_WIDTH)
    mixing[:, :HEAD_WIDTH] = 16 * _advance(0)
    sharp = np.full(HEAD_WIDTH, 6.0)
    head.add("blk.0.", attn_k=key, attn_v=np.eye(WIDTH), attn_output=mixing)
    head.add("blk.0.", attn_q_norm=sharp, attn_k_norm=sharp)
    steps = BLOCK + (dspark and from_anchor)
    head.add(fc=_fusion(head, 0), output_norm=_ONES, output=_output(head, steps))
    head.add("enc.", output_norm=_ONES)
    if dspark:
        head.metadata["sample_from_anchor"] = from_anchor
        head.add(markov_w1=head.noise(SIZE, 32, scale=4), markov_w2=head.noise(SIZE, 32, scale=0.2))
    if dspark and confident:
        head.add(conf_proj=head.noise(1, WIDTH + 32))
        head.tensors["conf_proj.bias"] = np.ones(1)
    return head


def _lattice_backbone():
    """Its logits put two wrong words above the right one, so the scores must pick the path. Its
    convolutions mix the context's half of each row with the row before."""
    head, groups = block_head(), 8
    for steps, gain in ((7, 1.1), (14, 1.05)):
        head.tensors["output.weight"][:, WORD] += gain * word_output(BLOCK + steps)[:, WORD]
    head.metadata |= {"conv_kernel_size": 2, "conv_group_size": WIDTH // groups}
    for part in ("attn", "ffn"):
        base, dynamic = np.zeros((2, 2, WIDTH)), head.noise(2, 2, groups, WIDTH, scale=0.1)
        base[:, 0], base[:, 1, CONTEXT], dynamic[:, :, : groups // 2] = 1, 0.3, 0
        head.tensors[f"blk.0.{part}_conv_base"] = base
        head.tensors[f"blk.0.{part}_conv_proj.weight"] = dynamic.reshape(-1, WIDTH)
    return head


def dflash2_head():
    """Its selector favours the word that follows the candidate before."""
    head, rank = _lattice_backbone(), WIDTH // 2
    head.metadata |= {"selector_rank": rank, "selector_top_k": _CANDIDATES}
    gate = head.noise(rank, WIDTH, scale=0.1)
    gate[:, CONSTANT] = 0.5
    before, after = word_output(-1)[:, :rank], word_output(0)[:, :rank]
    before[:, CONSTANT] = 0
    head.add(selector_predecessor=before, selector_successor=after, selector_hidden=gate)
    return head


def lilicorr_head():
    """Its scorer favours the word that follows the candidate before, and at first the word that
    lies two on from the features before the anchor."""
    head, nodes = _lattice_backbone(), (BLOCK - 1) * _CANDIDATES
    sizes = dict.fromkeys(("hidden_size", "factor_dim", "mlp_hidden_size"), WIDTH)
    sizes |= {"candidate_topk": _CANDIDATES, "num_heads": 2, "num_layers": 1}
    for key, value in (sizes | {"vector_eps": 1e-6, "logit_scale": 4.0}).items():
        head.metadata[f"lilicorr.{key}"] = value

    def factor(steps):
        matrix = _advance(steps) + head.writing(WIDTH, WIDTH) / 4
        matrix[:, CONSTANT] = 0
        return matrix

    # The scorer's own layer, and then its network for a candidate's five statistics.
    linear = {
        "lilicorr.pass_hidden_proj": head.writing(WIDTH, WIDTH),
        "lilicorr.context_proj": np.eye(WIDTH),
        "lilicorr.layers.0.attn.in_proj": head.noise(3 * WIDTH, WIDTH),
        "lilicorr.factor_input_proj": np.eye(WIDTH, 3 * WIDTH) + head.writing(WIDTH, 3 * WIDTH),
        "lilicorr.in_head": factor(0),
        "lilicorr.out_head": factor(1),
        "lilicorr.anchor_out_head": factor(2),
        "blk.1.attn_output": head.writing(WIDTH, WIDTH),
        "blk.1.ffn_up": head.noise(WIDTH, WIDTH),
        "blk.1.ffn_down": head.writing(WIDTH, WIDTH),
        "blk.2.ffn_norm": np.ones(5),
        "blk.2.ffn_up": head.noise(WIDTH, 5),
        "blk.2.ffn_down": head.writing(WIDTH, WIDTH),
    }
    for name, weight in linear.items():
        head.tensors |= {f"{name}.weight": weight, f"{name}.bias": np.zeros(len(weight))}
    head.add("blk.1.", attn_norm=_ONES, ffn_norm=_ONES)
    head.add(
        "lilicorr.",
        slot_embedding=head.writing(WIDTH, BLOCK - 1).T,
        rank_embedding=head.writing(WIDTH, _CANDIDATES).T,
        output_norm=_ONES,
        anchor_norm=_ONES,
    )
    head.tensors["lilicorr.attention_bias.bias"] = head.noise(2, nodes, nodes)
    return head


def assistant_head():
    """Gemma 4's MTP head: two layers without keys or values, wider than their target's stream."""
    head, own = TinyFile("gemma4-assistant", metadata=transformer_metadata(2)), 2 * WIDTH
    head.metadata |= {
        "embedding_length": own,
        "embedding_length_out": WIDTH,
        "nextn_predict_layers": 2,
        **gemma4_metadata(2),
    }
    widen, ones = np.eye(own, WIDTH), np.ones(own)
    for layer in range(2):
        head.add(
            f"blk.{layer}.",
            attn_norm=ones,
            attn_q=head.noise(HEADS * HEAD_WIDTH, own),
            attn_q_norm=np.full(HEAD_WIDTH, 0.2),
            attn_output=head.writing(own, HEADS * HEAD_WIDTH),
            post_attention_norm=0.1 * ones,
            ffn_norm=ones,
            ffn_gate=head.noise(WIDTH, own),
            ffn_up=head.noise(WIDTH, own),
            ffn_down=head.writing(own, WIDTH),
            post_ffw_norm=0.1 * ones,
            layer_output_scale=np.ones(1),
        )
    head.add(
        token_embd=_output(head, 1) @ widen.T, output_norm=ones, rope_freqs=np.ones(HEAD_WIDTH // 2)
    )
    projection = np.hstack([np.zeros((own, WIDTH)), widen @ _advance(1)])
    head.add("nextn.", pre_projection=projection, post_projection=widen.T)
    return head
