import json
import os

import pytest

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.cache_folder import conversations_folder
from foredraft.contracts.errors import DownloadError, InvalidRequestError, UnknownModelError
from tests.catalog import tiny_repo

MAIN = {"checkpoint": "org/m-GGUF:Q4_0"}


@pytest.fixture
def pulled(hub, catalog, gguf_bytes):
    hub.repos["org/m-GGUF"] = {"m-Q4_0.gguf": gguf_bytes}
    return catalog.fetch(catalog.save("m", MAIN).recipe).main_path


def stored(folder):
    return [p for p in folder.glob("*/*/**/*") if p.is_file() and ".locks" not in p.parts]


def test_a_download_stays_until_its_last_user_goes(catalog, pulled, tmp_path, gguf_bytes):
    others = {
        "alike": {"checkpoint": "org/m-GGUF:m-Q4_0.gguf"},
        "drafting": {"checkpoints": {"main": "a/b", "draft": str(pulled)}},
    }
    for name, document in others.items():
        catalog.save(name, document)
        assert catalog.removal("m").kept == (f"{pulled} stays, since {name} uses it too.",)
        catalog.remove(name)
    typo = catalog.home / "recipes/typo.json"
    typo.write_text(json.dumps(MAIN | {"lables": []}))
    assert str(typo) in catalog.removal("m").kept[0]
    typo.unlink()
    assert pulled.read_bytes() == gguf_bytes

    removal = catalog.remove("m")

    assert removal.size > len(gguf_bytes)
    assert stored(tmp_path / "hub") == []
    with pytest.raises(UnknownModelError):
        catalog.find("m")


def test_a_cut_download_goes_with_its_recipe(hub, catalog, gguf_bytes, tmp_path):
    hub.repos["org/m-GGUF"], hub.fault = {"m-Q4_0.gguf": gguf_bytes}, "short"
    with pytest.raises(DownloadError):
        catalog.fetch(catalog.save("m", MAIN).recipe)
    assert catalog.remove("m").size > len(gguf_bytes) // 2
    assert stored(tmp_path / "hub") == []


def test_what_another_program_downloaded_stays(catalog, pulled, tmp_path):
    other_home = Catalog(tmp_path / "other")
    other_home.fetch(other_home.save("m", MAIN).recipe)
    assert "no record" in other_home.remove("m").kept[0]
    os.utime(pulled, (1, 1))
    assert "no record" in catalog.remove("m").kept[0]
    assert pulled.is_file()


def test_a_file_that_the_user_brought_stays_and_one_that_is_gone_is_no_obstacle(
    catalog, gguf_bytes
):
    path = catalog.home / "models/mine.gguf"
    path.parent.mkdir(parents=True)
    path.write_bytes(gguf_bytes)
    for name, file in (("here", path), ("gone", path.with_name("gone.gguf"))):
        saved = catalog.save(name, {"checkpoint": str(file)})
        assert catalog.remove(name).deleted == (saved.path,)
    assert path.read_bytes() == gguf_bytes


def test_saved_conversations_go_with_a_models_last_recipe(catalog):
    model = catalog.home / "models/gone.gguf"
    for name in ("first", "last"):
        catalog.save(name, {"checkpoint": str(model)})
    folder = conversations_folder(catalog.home / "kv-cache", model)
    folder.mkdir(parents=True)
    (folder / "saved").write_bytes(bytes(5000))
    catalog.remove("first")
    assert folder.is_dir()
    assert catalog.remove("last").size > 5000
    assert not folder.exists()


def test_the_last_conversion_takes_its_safetensors_along(hub, catalog, tmp_path):
    hub.repos["org/m"] = tiny_repo.repository()
    for quant in ("Q8_0", "Q4_0"):
        catalog.fetch(catalog.resolve(f"org/m:{quant}").recipe)
    assert len(catalog.remove("org/m:Q8_0").deleted) == 1
    catalog.remove("org/m:Q4_0")
    assert (catalog.local_ggufs(), stored(tmp_path / "hub")) == ([], [])


def test_a_saved_copy_goes_and_the_original_is_never_touched(catalog, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/m.json").write_text(json.dumps(MAIN))
    team = Catalog(recipe_folders=[tmp_path / "team"])
    for name, origin in (("m", "folder"), ("smollm2-135m", "bundled")):
        team.save(name, {"description": "Mine."})
        team.remove(name)
        assert team.find(name).origin == origin
    with pytest.raises(InvalidRequestError, match=r"team/m\.json yourself"):
        team.remove("m")
