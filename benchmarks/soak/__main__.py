import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

from benchmarks import soak
from benchmarks.soak.run import Report, Sample, Soak
from tests.support import server

# From the sixth tenth to the last. Latency also shows other work on the machine, so it has more.
_MOST_GROWTH = {
    "median_ms": 1.5,
    "cpu_ms": 1.2,
    "server_mb": 1.1,
    "children_mb": 1.1,
    "disk_mb": 1.2,
}


def growth(report: Report) -> list[str]:
    early, late = report.samples[1], report.samples[-1]
    return [
        f"{name} grew from {getattr(early, name):.1f} to {getattr(late, name):.1f}"
        for name, most in _MOST_GROWTH.items()
        if getattr(late, name) > most * getattr(early, name)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=soak.__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument(
        "--minutes", type=float, default=1e6, help="ends early, with fewer requests"
    )
    given = parser.parse_args()
    # Beside the soak's own traffic, a start can take longer than a test would wait.
    server.PATIENCE = 900
    with tempfile.TemporaryDirectory() as home:
        report = Soak(Path(home), given.requests, given.clients, 60 * given.minutes).run(pause=3)
    print(f"{report.outcomes.total()} requests, {given.clients} clients, {report.seconds:.0f} s")
    print(f"{report.questions} questions, with {report.distinct_texts} distinct texts as answers")
    print(f"Disturbances: {', '.join(report.disturbances)}")
    for outcome, count in sorted(report.outcomes.items()):
        print(f"{count:7}  {outcome}")
    print(*(f"{field.name:>12}" for field in dataclasses.fields(Sample)))
    for sample in report.samples[1:]:
        print(*(f"{round(value, 1):12}" for value in dataclasses.astuple(sample)))
    faults = [*report.faults[:20], *growth(report)]
    print("\n".join(faults) or "No faults")
    sys.exit(bool(faults))


main()
