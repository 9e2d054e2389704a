import json
import runpy
from dataclasses import dataclass

import pytest

from tests.chat.samples import CHATML
from tests.support.server import SCRIPTED_ENGINE, write_recipe
from tests.support.tool_server import tool_call

TASK = "Shout the note into loud.txt."
COMMAND = "tr a-z A-Z < note.txt | tee loud.txt"
ANSWER = "The note is loud now."
# Each user's own settings name another server, at a port where nothing listens.
ELSEWHERE = "http://127.0.0.1:9"
# A real model takes minutes over an agent's first prompt, on a CPU.
REAL_SECONDS = 1400


@dataclass(frozen=True)
class Case:
    # Those that come before the task, and after it.
    before: list
    after: list
    # Its shell tool, and the arguments that run COMMAND.
    tool: str
    call: dict
    config_file: str
    config: str

    def arguments(self, task):
        return [*self.before, task, *self.after]


CASES = {
    "claude": Case(
        ["--print"],
        ["--allowedTools", "Bash"],
        "Bash",
        {"command": COMMAND},
        ".claude/settings.json",
        json.dumps({"env": {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_AUTH_TOKEN": "other"}}),
    ),
    "codex": Case(
        ["exec", "--skip-git-repo-check", "-c", 'sandbox_mode="workspace-write"'],
        [],
        "exec_command",
        {"cmd": COMMAND},
        ".codex/config.toml",
        f'model = "other"\nmodel_provider = "mine"\n'
        f'[model_providers.mine]\nname = "Mine"\nbase_url = "{ELSEWHERE}"\n',
    ),
    "opencode": Case(
        ["run"],
        [],
        "bash",
        {"command": COMMAND, "description": "Shout the note"},
        ".config/opencode/opencode.json",
        json.dumps({"$schema": "https://opencode.ai/config.json", "model": "mine/other"}),
    ),
}


# Each agent's own switches for a short prompt and few tools.
BRIEF = "You are a coding agent. Use your tools."
BRIEF_ARGUMENTS = {
    "claude": ["--bare", "--system-prompt", BRIEF, "--tools", "Bash"],
    "codex": [
        *("-c", f'instructions="{BRIEF}"', "-c", "include_permissions_instructions=false"),
        *("-c", "skills.include_instructions=false", "--disable", "multi_agent"),
        *("--disable", "goals", "--disable", "view_image"),
        *("-c", 'model_reasoning_effort="none"'),
    ],
    "opencode": ["--title", "Note"],
}
BRIEF_OPENCODE = {
    "agent": {"build": {"prompt": BRIEF, "permission": {"*": "deny", "bash": "allow"}}}
}


@pytest.mark.parametrize("agent", CASES)
def test_an_agent_finishes_a_task_with_a_tool(agent, isolated, small_model):
    case = CASES[agent]
    options = {"ctx_size": 65536, "chat_template": CHATML}
    write_recipe(isolated.state / "recipes", "small", small_model, options=options)
    # The answer is given only once the tool's output has come back in a prompt.
    call = tool_call(case.tool, **case.call)
    rules = [{"when": TASK, "say": call}, {"when": "PLUMS ARE RIPE", "say": ANSWER}]
    script = isolated.write("script.json", json.dumps(rules))
    config = isolated.write(case.config_file, case.config)
    (isolated.project / "note.txt").write_text("plums are ripe\n")

    scripted = {"RECIPE": "small", "ENGINE": SCRIPTED_ENGINE, "SCRIPTED_REPLIES": script}
    output = isolated.launch(agent, "--", *case.arguments(TASK), **scripted)

    assert (isolated.project / "loud.txt").read_text() == "PLUMS ARE RIPE\n"
    assert ANSWER in output
    assert config.read_text() == case.config
    requests = json.loads((isolated.home / "stats.json").read_text())["recent"]
    prompts = [(each["timings"]["cache_n"], each["timings"]["prompt_n"]) for each in requests]
    print("Cached and computed prompt tokens:", prompts)
    *_, first, (cached, _) = sorted(prompts, key=sum)
    assert cached >= 0.95 * sum(first)


@pytest.mark.slow
@pytest.mark.timeout(REAL_SECONDS + 60)
@pytest.mark.parametrize("agent", CASES)
def test_an_agent_runs_a_tool_and_reports_back_on_the_real_model(agent, isolated, reasoning_model):
    options = {"ctx_size": 32768, "threads": 1}
    sampling = {"temperature": 0, "reasoning_budget": 128, "max_tokens": 512}
    recipes = isolated.state / "recipes"
    write_recipe(recipes, "real", reasoning_model, options=options, sampling=sampling)
    # Only a tool can tell the model this word. opencode's prompt forbids `cat` in its shell.
    (isolated.project / "note.sh").write_text("echo The fruit is quince.\n")
    case = CASES[agent]
    task = f"Call the {case.tool} tool to run `sh note.sh`, then tell me what it printed."
    isolated.write(CASES["opencode"].config_file, json.dumps(BRIEF_OPENCODE))
    arguments = [*case.arguments(task), *BRIEF_ARGUMENTS[agent]]

    output = isolated.launch(agent, "--", *arguments, seconds=REAL_SECONDS, RECIPE="real")

    assert "quince" in output


@pytest.mark.parametrize("agent", ["aider"])
def test_aider_edits_a_file_through_the_real_model(agent, isolated, large_model):
    options = {"ctx_size": 8192, "threads": None}
    write_recipe(isolated.state / "recipes", "large", large_model, options=options)
    (isolated.project / ".env").write_text(f"OPENAI_API_BASE={ELSEWHERE}\nOPENAI_API_KEY=other\n")
    file = isolated.project / "greeting.py"
    file.write_text('def greet(name):\n    return f"Hello, {name}!"\n')
    task = "In greeting.py, change the word Hello to Goodbye."
    flags = ["--yes-always", "--no-git", "--no-check-update", "--no-show-release-notes"]
    flags += ["--analytics-disable"]

    isolated.launch(agent, "--model", "large", "--", *flags, "--message", task, file.name)

    assert runpy.run_path(str(file))["greet"]("Ada") == "Goodbye, Ada!"
