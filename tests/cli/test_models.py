import json
import subprocess
import sys

import pytest

from foredraft.catalog.progress import Progress
from foredraft.cli.progress import progress_bars


def test_check_prints_json_on_stdout_and_warnings_on_stderr(run, tmp_path):
    options = {"llamacpp_args": "--temp 0.3", "llamacpp_backend": "vulkan"}
    (tmp_path / "m.json").write_text(json.dumps({"checkpoint": "a/b", "recipe_options": options}))
    status, output, errors = run("check", "m.json")
    assert (status, json.loads(output)["sampling"]["temperature"]) == (0, 0.3)
    assert "llamacpp_backend" in errors
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize(("file", "cause"), [("m.json", '"labels"'), ("absent.json", "No such")])
def test_check_gives_a_fault_one_line_and_status_2(run, tmp_path, file, cause):
    (tmp_path / "m.json").write_text('{"checkpoint": "a/b", "lables": []}')
    status, output, errors = run("check", file)
    assert (status, output, len(errors.splitlines())) == (2, "", 1)
    assert file in errors
    assert cause in errors


def test_list_shows_what_is_downloaded_and_skips_a_broken_file(run, tmp_path, small_model):
    recipe = {"checkpoint": str(small_model), "speculative_config": {"spec_type": "none"}}
    (tmp_path / "mine.json").write_text(json.dumps(recipe))
    (tmp_path / "broken.json").write_text("{")
    status, output, errors = run("list", "--recipes", tmp_path)
    rows = [line.split()[:3] for line in output.splitlines()]
    assert status == 0
    assert ["mine", "yes", "none"] in rows
    assert ["smollm2-1.7b-draft", "no", "auto+draft"] in rows
    assert "broken.json" in errors


def test_pull_ends_with_the_path_of_the_main_gguf(run, small_model):
    status, output, _ = run("pull", small_model)
    assert (status, output.splitlines()[-1]) == (0, str(small_model))


def test_pull_says_when_it_is_offline(run):
    status, _, errors = run("pull", "smollm2-135m")
    assert status == 1
    assert "HF_HUB_OFFLINE" in errors


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_goes_to_stderr_with_names_as_plain_text(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    with progress_bars() as show:
        for done in range(1001):
            show(Progress("download", "[/b]m.gguf", done, 1000))
    output, errors = capsys.readouterr()
    assert output == ""
    assert "[/b]m.gguf" in errors
    assert "100%" in errors
    assert errors.count("\n") <= 11


def test_the_command_line_and_the_catalog_import_nothing_heavy():
    script = "import sys, foredraft.cli.main, foredraft.catalog.catalog; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "gguf", "huggingface_hub", "llama_cpp", "fastapi"} & set(modules)
