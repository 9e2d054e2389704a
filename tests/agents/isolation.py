"""Real agents run with no network but loopback, an empty environment and a temporary home."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# With its own process ids, nothing that an agent starts can outlive the test.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_ROOT = Path(__file__).resolve().parents[2]
_SECONDS = 540


def obstacle(agent):
    """Why the agent cannot run here, if it cannot."""
    if shutil.which(agent) is None:
        return f"{agent} is not on PATH; scripts/install_agents.sh installs it"
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"]).returncode:
        return "An agent runs only in a network namespace, and none can be made here"
    return None


class Isolation:
    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "project"
        self.state = self.home / "foredraft"
        self._temporary = folder / "tmp"
        for each in (self.state, self.project, self._temporary):
            each.mkdir(parents=True)

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def launch(self, agent, *arguments, **options):
        run = self.run("tests.agents.inside", agent, *arguments, **options)
        print(run.stdout, run.stderr)
        assert run.returncode == 0
        return run.stdout

    def run(self, module, agent, *arguments, seconds=_SECONDS, **variables):
        """`python -m MODULE AGENT ARGUMENTS`, with the agent on its PATH."""
        programs = filter(None, map(shutil.which, (agent, "node")))
        environment = {
            "PATH": os.pathsep.join([*(str(Path(each).parent) for each in programs), os.defpath]),
            "HOME": self.home,
            "TMPDIR": self._temporary,
            "FOREDRAFT_HOME": self.state,
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": _ROOT,
            **variables,
        }
        inside = [sys.executable, "-m", module, agent, *arguments]
        return subprocess.run(
            [shutil.which("unshare"), *_UNSHARE[1:], *inside],
            env=environment,
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
