import json
import os
import shutil

import pytest

from foredraft.catalog.catalog import STARTER, Catalog
from foredraft.catalog.checkpoint import HubCheckpoint
from foredraft.catalog.discovery.models import Discovery, Sources
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.contracts.errors import DownloadError, RecipeError, UnknownModelError
from tests.catalog.stores import fingerprint, ollama_model, put

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def user(tmp_path, catalog):
    return tmp_path / "user"


@pytest.fixture
def projector(write_gguf):
    return write_gguf("clip", "clip").read_bytes()


def found(catalog):
    return {entry.id: entry.source for entry in catalog.entries() if entry.source}


def spec_of(catalog, name):
    return catalog.locate(catalog.find(name).recipe)


def test_each_programs_models_have_the_names_that_it_gave_them(catalog, user, tmp_path, gguf_bytes):
    for path in (
        catalog.home / "models/plain.gguf",
        *(catalog.home / f"models/sub/big-0000{part}-of-00002.gguf" for part in (1, 2)),
        catalog.home / "models/half-00001-of-00002.gguf",
        tmp_path / "disk/linked.gguf",
        tmp_path / "hub/models--org--m-GGUF/snapshots/abc/m-UD-Q4_K_XL.gguf",
        user / ".lmstudio/models/pub/One-GGUF/One-Q4_K_M.gguf",
        *(user / f".cache/lm-studio/models/pub/Two-GGUF/two.{q}.gguf" for q in ("Q4_0", "f16")),
        user / ".cache/llama.cpp/org_old_old-Q8_0.gguf",
    ):
        put(path, gguf_bytes)
    manifest = json.dumps({"ggufFile": {"rfilename": "old-Q8_0.gguf"}}).encode()
    put(user / ".cache/llama.cpp/manifest=org=old=Q8_0.json", manifest)
    (catalog.home / "models/disk").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/loop").symlink_to(catalog.home / "models")
    for name in (f"{LIBRARY}/llama/latest", "registry.ollama.ai/me/x/7b", "hf.co/o/r/Q4_0"):
        ollama_model(user, name, model=gguf_bytes)
    ollama_model(user, f"{LIBRARY}/remote/cloud")

    assert found(catalog) == {
        **dict.fromkeys(("plain", "big", "linked"), "foredraft"),
        "org/m-GGUF:UD-Q4_K_XL": "huggingface",
        **dict.fromkeys(("one", "two@q4_0", "two@f16"), "lmstudio"),
        "org/old:Q8_0": "llama.cpp",
        **dict.fromkeys(("llama:latest", "me/x:7b", "hf.co/o/r:Q4_0"), "ollama"),
    }
    for name in (*found(catalog), "llama", "pub/One-GGUF", "org/m-GGUF:Q4_K_XL"):
        assert spec_of(catalog, name).main_path.read_bytes() == gguf_bytes
    assert catalog.faults() == []
    assert set(found(Catalog(sources=Sources(other_programs=False)))) == {"plain", "big", "linked"}


def test_lm_studios_folder_is_found_where_its_settings_put_it(catalog, user, tmp_path, gguf_bytes):
    put(tmp_path / "D/pub/moved/m.gguf", gguf_bytes)
    settings = json.dumps({"downloadsFolder": str(tmp_path / "D")}).encode()
    put(tmp_path / "studio/settings.json", settings)
    put(user / ".lmstudio-home-pointer", f"{tmp_path / 'studio'}\r\n".encode())
    assert found(catalog) == {"moved": "lmstudio"}


def test_an_ollama_model_keeps_its_settings_also_under_flags(catalog, user, gguf_bytes, projector):
    params = {"temperature": 0.2, "num_ctx": 512, "stop": ["END"], "num_predict": -1, "odd": 1}
    layers = {"params": params, "system": "Sé brief.".encode(), "projector": projector}
    ollama_model(user, f"{LIBRARY}/v/latest", model=gguf_bytes, template=b"{{ .Prompt }}", **layers)
    spec = catalog.locate(catalog.resolve("v", [("-c", ["64"])]).recipe)
    sampling = spec.recipe.sampling
    assert (sampling.temperature, sampling.stop, sampling.max_tokens) == (0.2, ("END",), None)
    assert (spec.recipe.system, spec.recipe.recipe_options.ctx_size) == ("Sé brief.", 64)
    assert spec.mmproj_path.read_bytes() == projector
    assert ['"odd"' in note for note in spec.notes] == [True]
    assert any("TEMPLATE" in warning for warning in catalog.find("v").warnings)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"layers": [{"mediaType": "x", "digest": "../../etc"}]}', '{"layers": 3}']
)
def test_a_damaged_manifest_is_named_and_hides_no_other(catalog, user, gguf_bytes, text):
    ollama_model(user, f"{LIBRARY}/good/latest", model=gguf_bytes)
    bad = put(user / f".ollama/models/manifests/{LIBRARY}/bad/latest", text.encode())
    assert (list(found(catalog)), [fault.path for fault in catalog.faults()]) == (
        ["good:latest"],
        [bad],
    )


def test_a_companion_goes_only_with_its_own_model(catalog, gguf_bytes, projector, write_gguf):
    models, head = catalog.home / "models", write_gguf("head", "eagle3")
    for name in ("qwen3-4b-Q4_0", "qwen3.5-4b-Q4_0", "alone/a-Q4_0", "alone/a-Q8_0", "x-MTP-Q4_0"):
        put(models / f"{name}.gguf", gguf_bytes)
    for name in ("mmproj-Qwen3-4B-F16", "mmproj-F16", "alone/mmproj-model-f16"):
        put(models / f"{name}.gguf", projector)
    put(models / "qwen3.5-4b-eagle3.gguf", head)

    def attached(name):
        spec = spec_of(catalog, name)
        return [path.stem for path in (spec.mmproj_path, spec.draft_path) if path]

    assert {name: attached(name) for name in found(catalog)} == {
        "qwen3-4b-Q4_0": ["mmproj-Qwen3-4B-F16"],
        "qwen3.5-4b-Q4_0": ["qwen3.5-4b-eagle3"],
        "a-Q4_0": ["mmproj-model-f16"],
        "a-Q8_0": ["mmproj-model-f16"],
        "x-MTP-Q4_0": [],
    }


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "lilicorr"])
def test_a_head_is_known_by_each_of_its_published_names(catalog, gguf_bytes, write_gguf, kind):
    put(catalog.home / "models/m-Q4_0.gguf", gguf_bytes)
    head = put(catalog.home / f"models/{kind}-m-Q4_0.gguf", write_gguf("head", "dflash"))
    assert spec_of(catalog, "m-Q4_0").draft_path == head
    assert HubCheckpoint("o/r", quant="Q4_0").select([head.name, "m-Q4_0.gguf"]) == ["m-Q4_0.gguf"]


def test_no_name_is_lost_to_another_model(catalog, user, gguf_bytes):
    first = put(catalog.home / "models/same.gguf", gguf_bytes)
    second = put(user / ".lmstudio/models/pub/same/m.gguf", gguf_bytes)
    offered = put(user / ".lmstudio/models/pub/GLM-4.7-Flash-GGUF/m.gguf", gguf_bytes)
    ollama_model(user, f"{LIBRARY}/llama/latest", model=gguf_bytes)
    catalog.save("mine", {"checkpoint": str(first), "aliases": ["llama"]})
    catalog.save("lmstudio/same", {"sampling": {"top_k": 3}})
    paths = [
        spec_of(catalog, name).main_path for name in ("same", "lmstudio/same", "glm-4.7-flash")
    ]
    assert paths == [first, second, offered]
    assert catalog.answering("llama").id == "mine"
    assert "ollama/llama:latest" in found(catalog)


@pytest.mark.parametrize("has_saved_settings", [False, True])
def test_removing_a_discovered_model_only_hides_it(catalog, user, gguf_bytes, has_saved_settings):
    ollama_model(user, f"{LIBRARY}/m/latest", model=gguf_bytes, system=b"Hi")
    before = fingerprint(user)
    saved = [catalog.save("m", {"sampling": {"top_k": 3}}).path] if has_saved_settings else []
    assert catalog.find("m").recipe.system == "Hi"

    assert list(catalog.remove("m").deleted) == saved

    with pytest.raises(UnknownModelError, match="pull m:latest"):
        Catalog().find("m")
    catalog.unhide("m")
    assert (list(found(catalog)), fingerprint(user)) == (["m:latest"], before)


def test_a_download_is_listed_once_from_its_first_byte_until_it_is_removed(
    hub, catalog, gguf_bytes
):
    name = "org/m-GGUF:Q4_0"
    hub.repos["org/m-GGUF"], hub.fault = {"m-Q4_0.gguf": gguf_bytes}, "short"
    with pytest.raises(DownloadError):
        catalog.fetch_checkpoint(name)
    assert catalog.unfinished_bytes(catalog.find(name).recipe) == len(gguf_bytes) // 2
    hub.fault = None
    catalog.fetch(catalog.find(name).recipe)
    assert list(found(Catalog(sources=Sources(other_programs=False)))) == [name]
    recipe = catalog.save("mine", {"checkpoint": name}).path
    assert found(catalog) == {}
    recipe.unlink()

    assert catalog.remove(name).size == len(gguf_bytes)
    assert (found(catalog), catalog.hidden()) == ({}, {})


def test_whoever_has_a_chat_model_needs_no_starter(catalog, user, gguf_bytes, write_gguf):
    put(catalog.home / "models/embedder.gguf", write_gguf("e", "bert"))
    assert catalog.startup_models() == [STARTER]
    ollama_model(user, f"{LIBRARY}/m/latest", model=gguf_bytes)
    assert (catalog.startup_models(), catalog.answering("default").id) == ([], "m:latest")
    catalog.save("default", {"sampling": {"top_k": 3}})
    assert Catalog().startup_models() == []


def test_a_listing_reads_no_vocabulary(small_model, tmp_path):
    with small_model.open("rb") as file:
        start = put(tmp_path / "start.gguf", file.read(1 << 17))
    assert (facts_of(start, brief=True).kind, facts_of(start).kind) == ("model", "unreadable")


def test_a_preset_and_a_folder_mean_what_they_do_to_llama_server(
    catalog, tmp_path, gguf_bytes, projector, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("dir/flat.gguf", "dir/seeing/weights.gguf", "own.gguf"):
        put(tmp_path / name, gguf_bytes)
    put(tmp_path / "dir/seeing/mmproj-other.gguf", projector)
    text = """version = 1
        [*]
        c = 8192 ; for all
        temp = 0.5
        [flat]
        LLAMA_ARG_CTX_SIZE = 64
        mmap = false
        jinja = true
        [custom]
        model = ./own.gguf
        load-on-startup = true
        [org/repo:Q8_0]
    """
    put(tmp_path / "models.ini", text.replace("\n", "\r\n").encode("utf-16"))
    catalog = Catalog(sources=Sources.read(models_dir="dir", preset="models.ini"))
    catalog.share_flags([("--temp", ["0.1"])])
    recipes = {name: catalog.find(name).recipe for name in found(catalog)}
    sizes = {name: recipe.recipe_options.ctx_size for name, recipe in recipes.items()}
    assert sizes == {"flat": 64, "seeing": 8192, "custom": 8192, "org/repo:Q8_0": 8192}
    assert {recipe.sampling.temperature for recipe in recipes.values()} == {0.1}
    assert recipes["flat"].recipe_options.mmap is False
    assert spec_of(catalog, "seeing").mmproj_path.name == "mmproj-other.gguf"
    assert spec_of(catalog, "custom").main_path == tmp_path / "own.gguf"
    assert catalog.startup_models() == ["custom"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[a]\nc = big", r'\[a\]: -c: is "big"'),
        ("[a]\n\njinja", "line 3"),
        ("c = 1\n[a]", "before the first section"),
        ("[*]\nmlock = maybe", "mlock"),
    ],
)
def test_a_bad_preset_names_its_fault(tmp_path, text, cause):
    with pytest.raises(RecipeError, match=cause):
        Sources.read(preset=str(put(tmp_path / "models.ini", text.encode())))


def test_saved_settings_copies_and_hiding_outlast_ollamas_update(catalog, user, write_gguf):
    def pull(version):
        shutil.rmtree(user / ".ollama", ignore_errors=True)
        kinds = {"model": "llama", "projector": "clip", "adapter": "lora"}
        files = {k: write_gguf(k, kind, rows=version).read_bytes() for k, kind in kinds.items()}
        for name in ("m", "small"):
            ollama_model(user, f"{LIBRARY}/{name}/latest", **files)
        return [*files.values(), files["model"]]

    pull(1)
    draft = catalog.find("small").recipe.checkpoints.main
    catalog.save("m", {"sampling": {"top_k": 3}, "speculative_config": {"draft_model": draft}})
    catalog.add("copy", catalog.find("m"), {})
    catalog.remove("small")

    updated = pull(2)

    for name in ("m", "copy"):
        spec = catalog.fetch(catalog.find(name).recipe)
        paths = spec.main_path, spec.mmproj_path, spec.lora[0].path, spec.draft_path
        assert [path.read_bytes() for path in paths] == updated
        assert (spec.recipe.sampling.top_k, spec.notes) == (3, ())
    assert catalog.get("small") is None
    shutil.rmtree(user / ".ollama")
    assert not catalog.is_downloaded(catalog.find("m").recipe)
    assert [path.suffix for path in catalog.remove("m").deleted] == [".json"]


@pytest.mark.parametrize("cache", ["hub", "user/.cache/llama.cpp"])
def test_a_recipe_follows_its_file_into_a_new_snapshot(catalog, tmp_path, gguf_bytes, cache):
    snapshots = tmp_path / cache / "models--org--m/snapshots"
    old = put(snapshots / "old/m-Q4_0.gguf", gguf_bytes)
    catalog.save("org/m:Q4_0", {"sampling": {"top_k": 3}})
    catalog.save("by-path", {"checkpoint": str(old)})
    new = put(snapshots / "new/m-Q4_0.gguf", gguf_bytes)
    assert spec_of(catalog, "by-path").main_path == old

    shutil.rmtree(old.parent)

    assert {spec_of(catalog, name).main_path for name in ("org/m:Q4_0", "by-path")} == {new}
    assert [f"{old} is gone" in note for note in spec_of(catalog, "by-path").notes] == [True]


def test_a_request_searches_the_folders_only_when_its_answer_may_have_changed(
    catalog, user, gguf_bytes, monkeypatch
):
    searches, scan = [], Discovery.scan
    monkeypatch.setattr(Discovery, "scan", lambda *given: searches.append(1) or scan(*given))
    manifest = ollama_model(user, f"{LIBRARY}/m/latest", model=gguf_bytes)
    os.utime(manifest, (1, 1))
    own = put(catalog.home / "models/own.gguf", gguf_bytes)
    catalog.save("mine", {"checkpoint": str(own), "aliases": ["gpt-4o", "*"]})
    names = ("m", "m:latest", "own", "gpt-4o", "claude", "haiku")
    answers = [catalog.answering(name).id for name in names]
    assert answers == ["m:latest", "m:latest", "own", "mine", "mine", "mine"]

    searches.clear()
    assert [catalog.answering(name).id for name in names] == answers
    assert (catalog.get("mine:latest"), searches) == (None, [])

    put(catalog.home / "models/new.gguf", gguf_bytes)
    assert catalog.answering("new").id == "new"
    ollama_model(user, f"{LIBRARY}/m/latest", model=gguf_bytes, system=b"Changed")
    assert catalog.answering("m").recipe.system == "Changed"
    Catalog().save("mine", {"aliases": None})
    assert catalog.get("gpt-4o") is None
    Catalog().remove("new")
    assert catalog.get("new") is None
    own.unlink()
    assert catalog.get("own") is None


def test_an_alias_with_a_bundled_recipes_name_costs_no_search(catalog, gguf_bytes, monkeypatch):
    own = put(catalog.home / "models/own.gguf", gguf_bytes)
    catalog.save("mine", {"checkpoint": str(own), "aliases": ["smollm2-135m"]})
    assert catalog.answering("smollm2-135m").id == "mine"
    monkeypatch.setattr(Discovery, "scan", lambda *_: pytest.fail("It searched again."))
    assert catalog.answering("smollm2-135m").id == "mine"


def test_a_name_is_found_however_its_accents_are_stored(catalog, gguf_bytes):
    path = put(catalog.home / "models/zoe\u0308.gguf", gguf_bytes)
    assert spec_of(catalog, "Zo\u00eb").main_path == path


def test_a_presets_keys_may_be_in_capitals_and_a_section_for_no_model_is_named(
    catalog, tmp_path, gguf_bytes
):
    model = put(tmp_path / "m.gguf", gguf_bytes)
    text = f"VERSION = 1\n[mine]\nModel = {model}\nTEMP = 0.5\nC = 3\n[typo]\nc = 64\n[{STARTER}]"
    catalog = Catalog(sources=Sources.read(preset=str(put(tmp_path / "m.ini", text.encode()))))
    recipe = spec_of(catalog, "mine").recipe
    assert (recipe.sampling.temperature, recipe.recipe_options.ctx_size) == (0.5, None)
    assert ["[typo]" in fault.message for fault in catalog.faults()] == [True]
