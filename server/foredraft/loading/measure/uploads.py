"""What a GPU's upload of the CPU's experts costs, and from how many rows it pays."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveFloat

from foredraft.contracts.cost_model import Upload, distinct_share
from foredraft.llama.devices import Device
from foredraft.llama.runner import LlamaRunner
from foredraft.llama.uploads import NEVER, upload_from
from foredraft.loading.context import experts_used
from foredraft.loading.measure.passes import time_pass
from foredraft.loading.measure.records import Disturbance, Measurement, Record

# The CPU's passes double from the first that no cache of experts serves. The widest pass of either
# kind takes a second or two.
_NARROWEST, _WIDEST = 40, 2048
# Enough to call for nearly all experts, and so few that their upload is most of the time.
_UPLOADED_ROWS = 128


@dataclass(frozen=True)
class UploadTimings(Measurement):
    least_rows: int
    seconds: PositiveFloat
    row_seconds: PositiveFloat


def tune_uploads(
    runner: LlamaRunner,
    devices: Sequence[Device],
    folder: Path | None,
    setup: str,
    watch: Disturbance,
) -> Upload | None:
    """Has the devices upload only where that is faster. None if passes are too narrow to tell."""
    limits, handles = runner.limits, [device.handle for device in devices]
    widest = min(_WIDEST, limits.batch_rows, limits.ubatch_rows or _WIDEST)
    if widest < 2 * _UPLOADED_ROWS:
        return None
    pick = random.Random(0).randrange

    def timed(rows: int, uploads: bool) -> float:
        upload_from(handles, 0 if uploads else NEVER)
        return time_pass(runner, [pick(runner.model.vocabulary.size) for _ in range(rows)])

    record = Record(UploadTimings, folder, runner.model.path, setup, widest)
    known = record.read(watch) or record.measure(
        lambda: UploadTimings(*measure_upload(timed, widest, experts_used(runner.model)))
    )
    upload_from(handles, known.least_rows)
    return Upload(known.least_rows, known.seconds, known.row_seconds)


def measure_upload(timed: Callable[[int, bool], float], widest: int, used: float) -> Upload:
    """`timed` runs that many unrelated tokens, with an upload or on the CPU."""

    def sent(rows: int) -> float:
        return distinct_share(used, rows, sequences=rows)

    # Noise only adds time, and a first pass also touches the buffers.
    narrow, ratio = _UPLOADED_ROWS, sent(widest) / sent(_UPLOADED_ROWS)
    short, wide = (min(timed(rows, True) for _ in range(2)) for rows in (narrow, widest))
    row = (wide - ratio * short) / (widest - ratio * narrow)
    # However noisy the timings, neither part may vanish: the cost model could never correct it.
    row = min(max(row, 0.02 * short / narrow), 0.98 * short / narrow)
    fixed = (short - narrow * row) / sent(narrow)

    # The CPU's lead falls about in a line with the rows.
    leads: list[tuple[int, float]] = []
    rows = _NARROWEST
    while rows <= widest and (not leads or leads[-1][1] > 0):
        uploading, on_cpu = fixed * sent(rows) + rows * row, timed(rows, False)
        # A stall, or a first pass's extra work, must not end the search.
        if on_cpu > uploading:
            on_cpu = min(on_cpu, timed(rows, False))
        leads.append((rows, uploading - on_cpu))
        rows *= 2
    if len(leads) < 2:
        return Upload(0, fixed, row)
    (before, earlier), (last, lead) = leads[-2:]
    crossing = last + (last - before) * lead / (earlier - lead) if earlier > lead else _WIDEST
    return Upload(int(min(crossing, _WIDEST)), fixed, row)
