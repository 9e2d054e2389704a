"""Progress bars for downloads and conversions. They go to stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.filesize import decimal

from foredraft.catalog.progress import OnProgress, Progress

_VERBS = {"download": "Downloading", "convert": "Converting", "quantize": "Quantizing"}


@contextmanager
def progress_bars() -> Iterator[OnProgress]:
    """A log file or a pipe gets a line for each tenth in place of a moving bar."""
    console = Console(stderr=True, markup=False, highlight=False)
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[amount]}"),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        redirect_stdout=False,
    )
    tasks: dict[str, bars.TaskID] = {}
    tenths: dict[str, int] = {}

    def show(progress: Progress) -> None:
        title, amount = f"{_VERBS[progress.stage]} {progress.name}", _amount(progress)
        if console.is_terminal:
            if title not in tasks:
                display.start()
                tasks[title] = display.add_task(title, total=progress.total or None, amount=amount)
            display.update(tasks[title], completed=progress.done, amount=amount)
            return
        share = progress.done / progress.total if progress.total else 0.0
        if tenths.get(title) != int(share * 10):
            tenths[title] = int(share * 10)
            console.print(f"{title}: {share:.0%} ({amount})", soft_wrap=True)

    try:
        yield show
    finally:
        if tasks:
            display.stop()


def _amount(progress: Progress) -> str:
    if progress.stage == "quantize":
        return f"{progress.done} of {progress.total} tensors"
    done = decimal(progress.done)
    return f"{done} of {decimal(progress.total)}" if progress.total else done
