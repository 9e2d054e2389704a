import gguf
import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.workers.open_model import open_model


def spec_of(path):
    return ModelSpec(Recipe(model_name="m", checkpoints={"main": str(path)}), path)


def test_a_file_that_is_no_gguf_is_named(tmp_path):
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html><html>Not found</html>")
    with pytest.raises(ModelLoadError, match=r"page\.gguf is not a GGUF"):
        open_model(spec_of(tmp_path / "page.gguf"), [])


def test_a_tokenizer_on_which_llama_cpp_aborts_leaves_this_process_alive(tmp_path):
    path = tmp_path / "byteless.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "a", "a"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(ModelLoadError, match=r"tokenizer of .*byteless\.gguf.*SIGABRT"):
        open_model(spec_of(path), [])
