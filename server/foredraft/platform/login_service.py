"""Starts a command when the user logs in: with systemd, launchd or Windows' Task Scheduler."""

import getpass
import os
import plistlib
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.sax.saxutils import escape

Manager = Literal["systemd", "launchd", "windows"]
Command = Sequence[str]

_LABEL = "org.foredraft.server"
# Longer than the server's default drain and flush together.
_STOP_SECONDS = 100
_UNIT = """\
[Unit]
Description=Foredraft

[Service]
ExecStart={command}
WorkingDirectory={folder}
{environment}Restart=on-failure
RestartSec=10
# Status 2 is a mistake in the arguments, which a restart does not mend.
RestartPreventExitStatus=2
# The server stops its models itself, once they have saved their caches.
KillMode=mixed
TimeoutStopSec={stop}

[Install]
WantedBy=default.target
"""
_TASK = """\
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo><Description>Foredraft</Description></RegistrationInfo>
  <Triggers><LogonTrigger><UserId>{user}</UserId></LogonTrigger></Triggers>
  <Principals>
    <Principal id="Author">
      <UserId>{user}</UserId><LogonType>InteractiveToken</LogonType>
    </Principal>
  </Principals>
  <Settings>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>5</Priority>
    <RestartOnFailure><Interval>PT1M</Interval><Count>3</Count></RestartOnFailure>
  </Settings>
  <Actions Context="Author">
    <Exec>
      <Command>conhost.exe</Command>
      <Arguments>--headless {command}</Arguments>
      <WorkingDirectory>{folder}</WorkingDirectory>
    </Exec>
  </Actions>
</Task>
"""


@dataclass(frozen=True)
class LoginService:
    file: Path
    text: str
    encoding: str
    # They fail if it is not running or not installed.
    stop: Sequence[Command]
    start: Sequence[Command]
    # Where its log is, as a path or a command.
    log: str


def own_manager() -> Manager:
    managers: dict[str, Manager] = {"win32": "windows", "darwin": "launchd"}
    return managers.get(sys.platform, "systemd")


def login_service(
    manager: Manager, command: Command, environment: Mapping[str, str], folder: Path, log: Path
) -> LoginService:
    """A task on Windows has no environment or log of its own, so its command must see to both."""
    if manager == "systemd":
        return _systemd(command, environment, folder)
    if manager == "launchd":
        return _launchd(command, environment, folder, log)
    return _task(command, folder, log)


def _systemd(command: Command, environment: Mapping[str, str], folder: Path) -> LoginService:
    def quoted(word: str) -> str:
        if re.fullmatch(r"[\w/.:=,@+-]+", word):
            return word
        escaped = re.sub(r'[\\"\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", word)
        return f'"{escaped.replace("%", "%%")}"'

    program, *arguments = map(quoted, command)
    text = _UNIT.format(
        command=" ".join([program, *(word.replace("$", "$$") for word in arguments)]),
        folder=str(folder).replace("%", "%%") if str(folder).isprintable() else "~",
        environment="".join(f"Environment={quoted(f'{k}={v}')}\n" for k, v in environment.items()),
        stop=_STOP_SECONDS,
    )
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    control, unit = ("systemctl", "--user"), "foredraft.service"
    return LoginService(
        config / "systemd/user" / unit,
        text,
        "utf-8",
        [(*control, "disable", "--now", unit)],
        [(*control, "daemon-reload"), (*control, "enable", "--now", unit)],
        "journalctl --user -u foredraft",
    )


def _launchd(
    command: Command, environment: Mapping[str, str], folder: Path, log: Path
) -> LoginService:
    job = {
        "Label": _LABEL,
        "ProgramArguments": list(command),
        "EnvironmentVariables": dict(environment),
        "WorkingDirectory": str(folder),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ExitTimeOut": _STOP_SECONDS,
        # Any other type has its CPU and disk throttled.
        "ProcessType": "Interactive",
        "StandardOutPath": str(log),
        "StandardErrorPath": str(log),
    }
    file = Path.home() / f"Library/LaunchAgents/{_LABEL}.plist"
    stop, start = ("launchctl", "unload", str(file)), ("launchctl", "load", "-w", str(file))
    return LoginService(file, plistlib.dumps(job).decode(), "utf-8", [stop], [start], str(log))


def _task(command: Command, folder: Path, log: Path) -> LoginService:
    user = "\\".join(filter(None, [os.environ.get("USERDOMAIN"), getpass.getuser()]))
    line = subprocess.list2cmdline(command)
    text = _TASK.format(user=escape(user), command=escape(line), folder=escape(str(folder)))
    file, task = log.with_name("service.xml"), ("/TN", "Foredraft")
    return LoginService(
        file,
        text,
        "utf-16",
        [("schtasks", "/End", *task), ("schtasks", "/Delete", *task, "/F")],
        [("schtasks", "/Create", *task, "/XML", str(file), "/F"), ("schtasks", "/Run", *task)],
        str(log),
    )
