import errno
import json
import os
import subprocess
import sys

import pytest

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import (
    InvalidRequestError,
    ModelLoadError,
    RecipeError,
    UnknownModelError,
)

MAIN = {"checkpoints": {"main": "org/repo:Q4_0"}}
OFF = {"speculative_config": {"spec_type": "none"}}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def test_a_broken_file_does_not_hide_the_others(catalog):
    write(catalog.home / "recipes/good.json", MAIN)
    broken = write(catalog.home / "recipes/broken.json", b"{")
    assert catalog.find("good").origin == "user"
    assert [fault.path for fault in catalog.faults()] == [broken]
    with pytest.raises(RecipeError, match=r"broken\.json"):
        catalog.resolve("broken")


def test_an_unknown_id_suggests_the_nearest(catalog):
    with pytest.raises(UnknownModelError, match=r'Did you mean "smollm2-1\.7b"'):
        catalog.resolve("smolm2-1.7b")


def test_lemonades_prefix_and_letter_case_may_be_left_out(catalog):
    write(catalog.home / "recipes/a.json", MAIN | {"model_name": "user.Coder"})
    assert catalog.find("coder").id == "user.Coder"


def test_a_gguf_path_is_known_by_its_stem_and_keeps_its_saved_settings(catalog, tmp_path):
    path = write(tmp_path / "elsewhere/tiny.gguf", b"")
    assert catalog.resolve(str(path)) == catalog.find("tiny")
    catalog.save("tiny", OFF)
    assert Catalog().resolve(str(path)).recipe.speculative_config.spec_type == "none"


def test_two_arguments_cannot_share_an_id(catalog, tmp_path):
    catalog.resolve(str(write(tmp_path / "a/tiny.gguf", b"")))
    with pytest.raises(RecipeError, match="both have the id"):
        catalog.resolve(str(write(tmp_path / "b/tiny.gguf", b"")))


def test_a_split_gguf_with_a_missing_part_names_it(catalog, tmp_path, gguf_bytes):
    entry = catalog.resolve(str(write(tmp_path / "big-00001-of-00002.gguf", gguf_bytes)))
    assert entry.id == "big"
    assert not catalog.is_downloaded(entry.recipe)
    with pytest.raises(ModelLoadError, match="big-00002-of-00002"):
        catalog.fetch(entry.recipe)


def test_a_missing_draft_stops_only_a_recipe_that_names_its_drafter(catalog, gguf_bytes):
    main = write(catalog.home / "models/main.gguf", gguf_bytes)
    entry = catalog.save("m", {"checkpoints": {"main": str(main), "draft": "org/small:Q4_0"}})
    (note,) = catalog.locate(entry.recipe).notes
    assert "org/small:Q4_0 is not on disk" in note
    insisting = catalog.save("m", {"speculative_config": {"spec_type": "draft-simple"}})
    assert not catalog.is_downloaded(insisting.recipe)
    spec = catalog.locate(catalog.save("m", OFF).recipe)
    assert (spec.draft_path, spec.notes) == (None, ())


def test_saving_shadows_a_bundled_recipe_and_leaves_it_alone(catalog):
    bundled = catalog.starter()
    original = bundled.path.read_bytes()
    assert catalog.preview(bundled.id, OFF).recipe.speculative_config.spec_type == "none"
    assert not catalog.home.exists()

    saved = catalog.save(bundled.id, OFF)

    assert Catalog().starter() == saved
    assert (saved.origin, saved.recipe.sampling) == ("user", bundled.recipe.sampling)
    assert bundled.path.read_bytes() == original


def test_saving_keeps_other_keys_and_overrules_every_other_spelling(catalog):
    options = {
        "llamacpp_args": "--temp 0.3 --spec-ngram-size-n 24",
        "llamacpp_backend": "vulkan",
        "speculative_config": {"method": "draft_model", "num_speculative_tokens": 7},
    }
    checkpoints = {"main": "org/repo:Q4_0", "draft": "org/small:Q4_0", "mmproj": "org/repo:p.gguf"}
    path = catalog.home / "recipes/any name.json"
    write(path, {"id": "m", "size": 2, "checkpoints": checkpoints, "recipe_options": options})
    changes = {"spec_type": "auto", "draft_model": None, "ngram_size_n": None}

    saved = catalog.save("m", {"speculative_config": changes})

    config, document = saved.recipe.speculative_config, catalog.find("m").document
    assert (config.spec_type, config.draft_model, config.ngram_size_n) == ("auto", None, None)
    assert (config.draft_max, saved.recipe.sampling.temperature, saved.path) == (7, 0.3, path)
    assert document["recipe_options"]["llamacpp_backend"] == "vulkan"
    assert (document["size"], document["checkpoints"]["mmproj"]) == (2, "org/repo:p.gguf")


def test_a_saved_copy_still_finds_the_files_beside_its_original(catalog, tmp_path):
    write(tmp_path / "team/chat.jinja", b"{{ messages }}")
    document = {"checkpoint": "big.gguf", "recipe_options": {"chat_template": "chat.jinja"}}
    write(tmp_path / "team/m.json", document)
    team = Catalog(recipe_folders=[tmp_path / "team"])
    team.save("m", OFF)
    recipe = team.find("m").recipe
    assert recipe.checkpoints.main == str(tmp_path / "team/big.gguf")
    assert recipe.recipe_options.chat_template == "{{ messages }}"
    assert recipe.speculative_config.spec_type == "none"


@pytest.mark.parametrize(
    "name", ["../../up", "/tmp/x", "..", ".hidden", "a\\b", "<b>é", "x.schema"]
)
def test_no_name_escapes_the_users_folder(catalog, name):
    assert catalog.save(name, MAIN).path.parent == catalog.home / "recipes"
    assert catalog.find(name).id == name


def test_saving_never_overwrites_another_recipes_file(catalog):
    other = write(catalog.home / "recipes/m.json", MAIN | {"model_name": "other"})
    assert catalog.save("m", MAIN).path != other
    assert catalog.find("other").path == other


def test_saving_an_argument_never_replaces_another_model_of_the_same_name(catalog, tmp_path):
    saved = catalog.save("tiny", MAIN)
    catalog.resolve(str(write(tmp_path / "tiny.gguf", b"")))
    with pytest.raises(RecipeError, match="another model"):
        catalog.save("tiny", OFF)
    assert Catalog().find("tiny") == saved


def test_a_remote_caller_stays_inside_the_configured_folders(catalog, tmp_path):
    inside = write(catalog.home / "models/in.gguf", b"")
    outside = write(tmp_path / "out.gguf", b"")
    assert catalog.resolve_remote(str(inside)).id == "in"
    for path in (outside, catalog.home / "../out.gguf", write(catalog.home / "m.json", MAIN)):
        with pytest.raises(InvalidRequestError, match="model folders"):
            catalog.resolve_remote(str(path))
    for changes in (
        {"speculative_config": {"draft_model": str(outside)}},
        {"recipe_options": {"llamacpp_args": f"-md {outside}"}},
        {"recipe_options": {"llamacpp_args": f"--chat-template-file {inside}"}},
        {"recipe_options": {"chat_template": "{{ 1 }}"}},
        {"recipe_options": {"lora": [{"path": str(outside)}]}},
        {"recipe_options": {"llamacpp_args": f"--lora-scaled {outside}:0.5"}},
        {"recipe_options": {"llamacpp_args": f"--mmproj {outside}"}},
        {"checkpoints": {"main": "org/repo", "mmproj": str(outside)}},
        {"mmproj": str(outside)},
    ):
        with pytest.raises(InvalidRequestError):
            catalog.save("m", MAIN | changes)


@pytest.mark.parametrize(
    "options",
    [
        {"rpc_servers": ["localhost:2"]},
        {"rpc_servers": "localhost:2"},
        {"llamacpp_args": "--rpc localhost:2"},
        {"llamacpp_args": "-c 8 --rpc=localhost:2", "rpc_servers": []},
        {"llamacpp_args": "--rpc localhost:2", "rpc_servers": ["localhost:1"]},
    ],
)
def test_no_spelling_sets_rpc_servers_over_http(catalog, options):
    write(
        catalog.home / "recipes/m.json", MAIN | {"recipe_options": {"rpc_servers": ["localhost:1"]}}
    )
    catalog.resolve("smollm2-135m", [("--rpc", ["localhost:2"])])
    for name in ("m", "new", "smollm2-135m"):
        with pytest.raises(InvalidRequestError, match="RPC servers"):
            catalog.preview(name, MAIN | {"recipe_options": options})
    assert catalog.save("m", OFF).recipe.recipe_options.rpc_servers == ("localhost:1",)


def test_aliases_are_ids_and_only_a_request_gets_the_wildcard(catalog):
    with pytest.raises(UnknownModelError):
        catalog.answering("gpt-4o")
    catalog.save("m", MAIN | {"aliases": ["Coder", "*", "smollm2-135m"]})
    assert catalog.find("coder").id == catalog.answering("gpt-4o").id == "m"
    assert (catalog.find("smollm2-135m").origin, catalog.answering("smollm2-135m").id) == (
        "bundled",
        "m",
    )
    with pytest.raises(UnknownModelError):
        catalog.removal("gpt-4o")
    with pytest.raises(RecipeError, match="another name"):
        catalog.save("m", {"aliases": ["default"]})


def test_a_change_to_a_file_from_the_command_line_outlasts_the_server(catalog, tmp_path):
    path = write(tmp_path / "team/m.json", {"checkpoint": "big.gguf", "description": "Ours."})
    catalog.resolve(str(path))
    catalog.save("m", OFF)
    assert catalog.find("m") == Catalog().resolve(str(path))
    assert catalog.find("m").recipe.speculative_config.spec_type == "none"
    assert json.loads(path.read_text())["checkpoints"] == {"main": "big.gguf"}


def test_a_flag_wins_until_its_setting_is_changed_and_is_never_saved(catalog):
    catalog.save("m", MAIN | {"recipe_options": {"ctx_size": 100}})
    entry = catalog.resolve("m", [("-c", ["200"]), ("--temp", ["0"])])
    assert "-c on the command line replaces" in entry.warnings[0]
    assert catalog.save("m", OFF).recipe.recipe_options.ctx_size == 200

    catalog.save("m", {"recipe_options": {"ctx_size": 300}})

    recipe = catalog.find("m").recipe
    assert (recipe.recipe_options.ctx_size, recipe.sampling.temperature) == (300, 0)
    assert Catalog().find("m").recipe.sampling.temperature == 1


def test_a_flags_file_that_goes_missing_breaks_only_its_own_model(catalog, tmp_path):
    template = write(tmp_path / "t.jinja", b"{{ messages }}")
    catalog.resolve("smollm2-135m", [("--chat-template-file", [str(template)])])
    template.unlink()
    assert catalog.find("smollm2-1.7b").origin == "bundled"
    assert ["t.jinja" in fault.message for fault in catalog.faults()] == [True]


PATCH_OFTEN = """
import sys
from foredraft.catalog.catalog import Catalog
catalog = Catalog()
print(flush=True), sys.stdin.read()
for turn in range(25):
    catalog.save("m", {"recipe_options": {"chat_template_kwargs": {f"{sys.argv[1]}{turn}": 1}}})
"""


def test_two_servers_that_patch_one_recipe_keep_both_patches(catalog):
    catalog.save("m", MAIN)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", PATCH_OFTEN, "a"], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", PATCH_OFTEN, "b"], **pipes) as second,
    ):
        for server in (first, second):
            server.stdout.readline()
        first.stdin.close()
        second.stdin.close()
    assert len(catalog.find("m").recipe.recipe_options.chat_template_kwargs) == 50


def test_a_bad_change_or_a_full_disk_leaves_the_saved_recipe_as_it_was(catalog, monkeypatch):
    saved = catalog.save("m", MAIN)
    with pytest.raises(RecipeError, match="draft_max"):
        catalog.save("m", {"speculative_config": {"draft_max": -1}})

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RecipeError, match="No space left"):
        catalog.save("m", OFF)
    assert catalog.find("m") == saved
    assert list(saved.path.parent.iterdir()) == [saved.path]


KILL_AT_EVERY_CALL = """
import itertools, os, sys
from foredraft.catalog import catalog as module

catalog, write = module.Catalog(), module.write_atomically

def write_until_killed(*arguments):
    calls = itertools.count()
    sys.setprofile(lambda _, event, __: event == "c_return" and next(calls) == at and os.kill(os.getpid(), 9))
    write(*arguments)
    os._exit(0)

for at in itertools.count(0, 2):
    catalog.save("m", {"checkpoint": "org/repo", "description": "old"})
    if os.fork() == 0:
        module.write_atomically = write_until_killed
        catalog.save("m", {"description": "new"})
    status = os.wait()[1]
    print(catalog.find("m").description, len(catalog.faults()), flush=True)
    if status == 0:
        break
"""  # noqa: E501


def test_a_kill_at_any_point_of_a_save_leaves_the_old_recipe_or_the_new(catalog):
    output = subprocess.check_output([sys.executable, "-c", KILL_AT_EVERY_CALL], text=True)
    *killed, finished = output.splitlines()
    assert (set(killed), finished) == ({"old 0", "new 0"}, "new 0")
