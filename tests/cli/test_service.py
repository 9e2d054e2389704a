import os
import plistlib
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

AWKWARD = 'a "b" 100% $HOME <&> \\'


@pytest.fixture
def calls(run, tmp_path, monkeypatch):
    """What a stand-in for systemctl was asked."""
    program = tmp_path / "bin/systemctl"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "calls"


@pytest.mark.skipif(sys.platform != "linux", reason="It installs a systemd unit")
def test_a_unit_is_installed_started_and_removed(run, calls, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_API_KEY", "secret")
    unit, arguments = (
        tmp_path / "config/systemd/user/foredraft.service",
        ("smollm2-135m", "-c", "64"),
    )
    assert run("service", "install", *arguments, "--port", "9")[0] == 0
    assert unit.read_text() == run("service", "print", *arguments, "--port", "9")[1]
    assert "serve smollm2-135m -c 64 --port 9\n" in unit.read_text()
    assert ("FOREDRAFT_API_KEY=secret" in unit.read_text(), unit.stat().st_mode & 0o77) == (True, 0)
    assert run("service", "uninstall")[0] == 0
    assert not unit.exists()
    assert [line.split()[1] for line in calls.read_text().splitlines()[-2:]] == [
        "enable",
        "disable",
    ]


@pytest.mark.parametrize("mistake", ["--prot 1", "no-such-model", "-c big", "--port 99999"])
def test_a_mistake_installs_nothing(run, calls, tmp_path, mistake):
    assert run("service", "install", *mistake.split())[0] != 0
    assert not (calls.exists() or (tmp_path / "config").exists())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="It needs systemd")
def test_systemd_accepts_a_unit_with_awkward_text(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", AWKWARD)
    unit = tmp_path / "foredraft.service"
    unit.write_text(run("service", "print", "--manager", "systemd", "--alias", AWKWARD)[1])
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (checked.returncode, "foredraft" in checked.stderr) == (0, False)
    assert r'"a \x22b\x22 100%% $$HOME <&> \x5c"' in unit.read_text()


def test_awkward_text_stays_one_argument_for_launchd_and_windows(run):
    def printed(manager):
        return run("service", "print", "--manager", manager, "--alias", AWKWARD)[1]

    assert plistlib.loads(printed("launchd").encode())["ProgramArguments"][-1] == AWKWARD
    arguments = ElementTree.fromstring(printed("windows")).find(".//{*}Arguments").text
    assert arguments.endswith(subprocess.list2cmdline(["serve", "--alias", AWKWARD]))


def test_a_windows_task_gets_its_variables_and_a_log(run, tmp_path):
    (tmp_path / "service.json").write_text('{"environment": {"FOREDRAFT_PORT": "wrong"}}')
    assert run("service", "start", "--", tmp_path, "serve", "--offline")[0] == 1
    assert "FOREDRAFT_PORT" in (tmp_path / "server.log").read_text()
