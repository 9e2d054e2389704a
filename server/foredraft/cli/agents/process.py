"""Applies an agent's settings: runs it with them, or spells them as a shell script."""

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from urllib.parse import urlsplit

from foredraft.cli.agents.settings import Settings, SettingsFile
from foredraft.contracts.errors import ForedraftError
from foredraft.platform import processes

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def as_script(program: str, settings: Settings, extra: Sequence[str]) -> str:
    lines = [f"export {name}={shlex.quote(text)}" for name, text in settings.environment.items()]
    words = [program]
    if any(isinstance(argument, SettingsFile) for argument in settings.arguments):
        lines.append("settings=$(mktemp -d)")
    for argument in (*settings.arguments, *extra):
        if isinstance(argument, SettingsFile):
            words.append(f'"$settings/{argument.name}"')
            lines.append(f"printf '%s\\n' {shlex.quote(argument.text)} > {words[-1]}")
        else:
            words.append(shlex.quote(argument))
    return "\n".join([*lines, " ".join(words)])


def run(program: str, settings: Settings, extra: Sequence[str], url: str) -> int:
    """Returns the agent's exit status, as a shell would report it."""
    with tempfile.TemporaryDirectory(prefix="foredraft-") as folder:
        command = [program]
        for argument in (*settings.arguments, *extra):
            if isinstance(argument, SettingsFile):
                path = Path(folder, argument.name)
                path.write_text(argument.text)
                argument = str(path)
            command.append(argument)
        environment = {**os.environ, **_around_proxies(url), **settings.environment}
        try:
            agent = subprocess.Popen(command, env=environment)
        except OSError as error:
            raise ForedraftError(f"Cannot run {program}: {error.strerror}.") from None
        with _leaving_signals_to(agent):
            status = agent.wait()
    return status if status >= 0 else 128 - status


def _around_proxies(url: str) -> dict[str, str]:
    """Agents would send even a loopback request to the user's HTTP proxy."""
    host = urlsplit(url).hostname
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if host not in _LOOPBACK or listed == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{listed},{host}" if listed else host)


@contextmanager
def _leaving_signals_to(agent: subprocess.Popen[bytes]) -> Iterator[None]:
    def pass_on(number: int, _frame: FrameType | None) -> None:
        # The terminal sends Ctrl-C to the agent itself, and a second one would make it quit.
        if number != signal.SIGINT:
            agent.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in processes.TERMINAL_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
