"""Token traces, and the cost curves that they are replayed against."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from foredraft.bench.client import Server
from foredraft.bench.files import read_json, read_json_lines
from foredraft.bench.live import Turn
from foredraft.contracts.errors import BenchError

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# (rows, seconds) of one pass.
Curve = Annotated[tuple[tuple[PositiveInt, _Seconds], ...], Field(min_length=2)]

# Invented, with the shape of a GPU's: 10 ms a pass, and 1% more for each further row.
FLAT_CURVE: Curve = tuple((rows, 0.01 * (0.99 + 0.01 * rows)) for rows in (1, 2, 4, 8, 16, 32, 64))


class Trace(BaseModel, frozen=True):
    workload: str = "traces"
    name: str = ""
    prompt: tuple[NonNegativeInt, ...] = Field(min_length=1)
    output: tuple[NonNegativeInt, ...]
    # As the server had measured it when the recording ended.
    cost_curve: Curve | None = None


def traces_as_json_lines(turns: Sequence[Turn], label: str, curve: Curve | None) -> str:
    traces = [
        Trace(
            workload=turn.workload,
            name=sample.prompt.name,
            prompt=sample.reply.prompt_token_ids,
            output=sample.reply.token_ids,
            cost_curve=curve,
        )
        for turn in turns
        for sample in turn.samples
        if turn.label == label and sample.repeat == 0 and sample.reply
    ]
    return "".join(json.dumps(trace.model_dump()) + "\n" for trace in traces)


def read_traces(path: Path) -> list[Trace]:
    traces = []
    for number, record in read_json_lines(path):
        try:
            traces.append(Trace.model_validate(record))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the line"
            raise BenchError(
                f"{path}, line {number}, is not a trace from --record ({place}: {fault['msg']})."
            ) from error
    if not traces:
        raise BenchError(f"{path} holds no traces.")
    return traces


def served_curve(server: Server, model: str | None = None) -> Curve:
    return _curve_in(server.get("/stats"), f"{server.url}/stats", model)


def saved_curve(path: Path) -> Curve:
    """From a list of pairs, or from a saved answer of `/v1/stats`."""
    return _curve_in(read_json(path), str(path), None)


def _curve_in(document: Any, origin: str, model: str | None) -> Curve:
    try:
        if isinstance(document, dict):
            name = document["default_model"] if model in (None, "default") else model
            loads = {entry["model_name"]: entry["load"] for entry in document["models"]}
            document = loads[name]["cost_curve"]
        curve: Curve = TypeAdapter(Curve).validate_python(document)
    except (ValidationError, LookupError, TypeError) as error:
        raise BenchError(
            f"{origin} holds no cost curve: two or more [rows, seconds] pairs above zero, alone or "
            "in the statistics of a Foredraft server with its model loaded."
        ) from error
    points = dict(curve)
    if 1 not in points or len(points) < len(curve):
        raise BenchError(f"The cost curve of {origin} needs the cost of 1 row, and each row once.")
    return tuple(sorted(curve))
