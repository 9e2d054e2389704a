"""Token traces, and the cost curves that they are replayed against."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from foredraft.bench.client import Server
from foredraft.bench.errors import BenchError
from foredraft.bench.files import read_json, read_json_lines
from foredraft.bench.live import Turn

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
    document = read_json(path)
    return _curve_in(
        {"cost_curve": document} if isinstance(document, list) else document, str(path)
    )


def _curve_in(document: Any, origin: str, model: str | None = None) -> Curve:
    try:
        curve: Curve = TypeAdapter(Curve).validate_python(_find_curve(document, model))
    except ValidationError as error:
        raise BenchError(
            f"{origin} holds no cost_curve of two or more [rows, seconds] pairs above zero."
        ) from error
    points = dict(curve)
    if 1 not in points or len(points) < len(curve):
        raise BenchError(f"The cost curve of {origin} needs the cost of 1 row, and each row once.")
    return tuple(sorted(curve))


def _find_curve(value: Any, model: str | None) -> Any:
    """The first in the document, unless the named model has its own."""
    if isinstance(value, dict) and value.get("cost_curve"):
        return value["cost_curve"]
    children = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(children, list):
        return None
    children = sorted(children, key=lambda c: not (isinstance(c, dict) and model in c.values()))
    return next(filter(None, (_find_curve(child, model) for child in children)), None)
