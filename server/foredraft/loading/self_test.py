"""Compares a device's fast path with the plain one, before any request depends on it."""

import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import BatchEntry, PassOutput
from foredraft.llama.runner import LlamaRunner

# A GPU may round the same pass differently twice. This is a share of the range of a row's logits.
_TOLERANCE = 0.01
_ROWS = 4


def top_k_fault(runner: LlamaRunner) -> str | None:
    """Why the device's top candidates cannot stand in for whole rows. The slots must be empty."""
    try:
        top = _run(runner, candidates=True)
    except ModelFailedError as error:
        return f"it failed: {error}"
    if top.candidates is None or not runner.top.on_device:
        return "llama.cpp cannot run it there"
    logits, ids = _run(runner, candidates=False).values, np.sort(top.candidates)
    if ids.min() < 0 or ids.max() >= logits.shape[1] or not np.diff(ids).all():
        return "it gave invalid token ids"
    # Some models rule tokens out with an infinite logit.
    tolerance = _TOLERANCE * np.ptp(logits[np.isfinite(logits)])
    named = np.take_along_axis(logits, top.candidates, axis=1)
    highest = np.sort(logits)[:, -ids.shape[1] :]
    pairs = (top.values, named), (np.sort(named), highest)
    if not all(np.allclose(*pair, rtol=0, atol=tolerance) for pair in pairs):
        return "it did not give the highest logits"
    return None


def _run(runner: LlamaRunner, *, candidates: bool) -> PassOutput:
    """One request with a draft, beside one without."""
    size, rows = runner.model.vocabulary.size, min(_ROWS, runner.limits.candidate_rows)
    first, second, *draft = (size * n // (rows + 2) for n in range(1, rows + 2))
    entries = [BatchEntry(0, 0, [first], True, draft), BatchEntry(1, 0, [second], True)]
    try:
        return runner.submit(entries, candidates=candidates).wait()
    finally:
        for entry in entries:
            runner.truncate(entry.slot, 0)
