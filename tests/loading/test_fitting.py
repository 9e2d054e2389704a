"""Fitting, on stated sizes: no GPU is involved."""

import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.loading.fitting import MemoryEstimate, fit

GIB = 1 << 30
# 8 GiB of weights in 32 layers, and 1 GiB for every 8,192 tokens of context.
MODEL = MemoryEstimate("model.gguf", 8 * GIB, 32, 131_072, lambda context: context * GIB // 8192)


def test_with_room_the_context_is_the_trained_length():
    assert fit(MODEL, 64 * GIB, None, None, None).context_size == 131_072


def test_the_context_shrinks_to_leave_host_memory_free():
    fitted = fit(MODEL, 16 * GIB, None, None, None)
    assert 30_000 < fitted.context_size < 40_000
    assert fitted.gpu_layers == 0


def test_the_context_shrinks_before_layers_leave_the_gpu():
    fitted = fit(MODEL, 64 * GIB, 12 * GIB, None, None)
    assert (fitted.context_size, fitted.gpu_layers) == (24_576, 32)


def test_layers_leave_a_gpu_that_is_too_small_for_a_comfortable_context():
    fitted = fit(MODEL, 64 * GIB, 6 * GIB, None, None)
    assert fitted.gpu_layers == 17
    assert fitted.context_size >= 8192
    assert fitted.gpu_bytes <= 5 * GIB


def test_what_the_recipe_sets_is_kept_and_the_rest_gives_way():
    assert fit(MODEL, 64 * GIB, 13 * GIB, 131_072, None).gpu_layers == 16
    assert fit(MODEL, 64 * GIB, 13 * GIB, 1000, 4).context_size == 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (4 * GIB, None, None, None),
            "Too little memory for model.gguf.*8.5 GiB, and 4.0 GiB is free",
        ),
        ((16 * GIB, None, 131_072, None), "context of 131072 tokens.*lower ctx_size"),
        ((64 * GIB, 4 * GIB, None, 32), "Too little GPU memory.*gpu_layers"),
    ],
)
def test_too_little_memory_names_the_need_and_the_fix(arguments, message):
    with pytest.raises(ModelLoadError, match=message):
        fit(MODEL, *arguments)
