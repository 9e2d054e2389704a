import json

import pytest

from foredraft.catalog.catalog import Catalog
from tests.catalog.stores import ollama_model, put
from tests.webui.ggufs import write_gguf


@pytest.fixture
def model(tmp_path):
    (tmp_path / "files").mkdir()
    return write_gguf(tmp_path / "files/My model.gguf", "llama")


def recipe(name):
    return Catalog().find(name).recipe


def test_a_gguf_gets_a_recipe_that_another_does_not_replace_unasked(run, model):
    other = write_gguf(model.with_name("other.gguf"), "llama")
    assert [run("add", model)[0], run("add", model)[0]] == [0, 0]
    assert "already has the name" in run("add", other, "--name", "My model")[2]
    assert recipe("My model").checkpoints.main == str(model)
    run("add", other, "--name", "My model", "--overwrite")
    assert recipe("My model").checkpoints.main == str(other)
    assert "not a model" in run("add", write_gguf(model.with_name("p.gguf"), "clip"))[2]


def test_a_modelfiles_paths_start_at_its_folder(run, model):
    projector = write_gguf(model.with_name("eyes.gguf"), "clip")
    text = 'FROM "./My model.gguf"\r\nFROM eyes.gguf\r\nSYSTEM """Sé\r\nbrief."""\r\nTEMPLATE x'
    put(model.with_name("Modelfile.txt"), text.encode("utf-16"))
    status, _, errors = run("add", "files/Modelfile.txt")
    added = recipe("files")
    assert (status, added.system, "TEMPLATE" in errors) == (0, "Sé\nbrief.", True)
    assert (added.checkpoints.main, added.checkpoints.mmproj) == (str(model), str(projector))


def test_a_modelfile_inherits_from_a_model_of_ollamas(run, model, tmp_path):
    layers = {"model": model, "system": b"Old", "params": {"top_k": 3, "stop": ["a"]}}
    ollama_model(tmp_path / "user", "registry.ollama.ai/library/base/latest", **layers)
    put(tmp_path / "pirate.Modelfile", b"FROM base\nPARAMETER stop b")
    assert run("add", "pirate.Modelfile")[0] == 0
    added = recipe("pirate")
    assert (added.system, added.sampling.top_k, added.sampling.stop) == ("Old", 3, ("b",))
    assert recipe("base").sampling.stop == ("a",)
    put(tmp_path / "Modelfile", b"FROM absent:7b")
    assert "pull its models with Ollama first" in run("add", ".")[2]


def test_lemonades_list_gives_a_recipe_for_each_gguf_model(run, tmp_path):
    models = {
        "Phi": {"checkpoint": "o/phi-GGUF:Q4_0", "recipe": "llamacpp", "mmproj": "mmproj.gguf"},
        "Npu": {"checkpoint": "amd/x", "recipe": "ryzenai-llm"},
    }
    put(tmp_path / "user_models.json", json.dumps(models).encode("utf-8-sig"))
    put(tmp_path / "recipe_options.json", b'{"user.Phi": {"ctx_size": 77}}')
    status, _, errors = run("add", "user_models.json")
    added = recipe("user.Phi")
    assert (status, 'skipped "Npu"' in errors) == (0, True)
    assert (added.checkpoints.mmproj, added.recipe_options.ctx_size) == (
        "o/phi-GGUF:mmproj.gguf",
        77,
    )


def test_rm_hides_a_discovered_model_and_pull_lists_it_again(run, model, tmp_path):
    file = put(tmp_path / "user/.lmstudio/models/pub/Theirs-GGUF/m.gguf", model)
    assert "theirs is hidden" in run("rm", "theirs")[1]
    assert ("lmstudio" in run("list")[1], file.exists()) == (False, True)
    assert run("pull", "theirs")[1].strip() == str(file)
    assert "lmstudio" in run("list")[1]
