import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.catalog.catalog import Catalog
from foredraft.catalog.files import removal
from foredraft.contracts.cache_folder import conversations_folder
from foredraft.contracts.errors import DownloadError, InvalidRequestError, UnknownModelError
from tests.catalog import tiny_repo

MAIN = {"checkpoint": "org/m-GGUF:Q4_0"}


@pytest.fixture
def pulled(hub, catalog, gguf_bytes):
    hub.repos["org/m-GGUF"] = {"m-Q4_0.gguf": gguf_bytes}
    return catalog.fetch(catalog.save("m", MAIN).recipe).main_path


def stored(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return [path for path in files if ".locks" not in path.parts]


def pull_in_a_child(catalog, checkpoint, prelude):
    """Runs `prelude` in the downloading process first."""
    fetch = (
        "from foredraft.catalog import checkpoint, fetch_job\n"
        "from foredraft.catalog.files.store import Store, hub_cache_folder\n"
        "store = Store(Path(sys.argv[1]), hub_cache_folder())\n"
        "fetch_job.fetch(checkpoint.parse_checkpoint(sys.argv[2]), store, lambda _: None)"
    )
    script = f"import os, sys\nfrom pathlib import Path\n{prelude}\n{fetch}"
    command = [sys.executable, "-c", script, catalog.home / "models", checkpoint]
    return subprocess.run(command).returncode


def move_to_the_shared_store(link, *other_repos):
    """As huggingface_hub keeps what it fetched through Xet."""
    hub, blob = link.parents[3], link.resolve()
    shared = hub / "blobs/bb" / ("b" * 64)
    shared.parent.mkdir(parents=True)
    blob.rename(shared)
    shared.with_suffix(".refs").write_text(f"{blob.relative_to(hub)}\n")
    for each in (blob, *(hub / repo / "blobs/etag" for repo in other_repos)):
        each.parent.mkdir(parents=True, exist_ok=True)
        each.symlink_to(os.path.relpath(shared, each.parent))
    return shared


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

    assert catalog.remove("m").size > len(gguf_bytes)
    assert stored(tmp_path / "hub") == []
    with pytest.raises(UnknownModelError):
        catalog.find("m")


def test_a_cut_download_goes_with_its_recipe(hub, catalog, gguf_bytes, tmp_path):
    hub.repos["org/m-GGUF"], hub.fault = {"m-Q4_0.gguf": gguf_bytes}, "short"
    with pytest.raises(DownloadError):
        catalog.fetch(catalog.save("m", MAIN).recipe)
    assert catalog.remove("m").size > len(gguf_bytes) // 2
    assert stored(tmp_path / "hub") == []


@pytest.mark.parametrize(
    "moment",
    [
        'event == "os.symlink" and args[1].endswith("1-of-00002.gguf")',
        'event == "os.rename" and "blobs" in args[0]',
        'event == "open" and str(args[0]).endswith(".partial") and any(hub.rglob("*.gguf"))',
        'event == "os.symlink" and args[1].endswith("2-of-00002.gguf")',
    ],
    ids=["before the link", "before the blob", "after the link", "between two parts"],
)
def test_a_killed_pull_can_be_removed_or_finished(hub, catalog, gguf_bytes, tmp_path, moment):
    names = [f"m-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.repos["org/m-GGUF"] = {name: gguf_bytes + name.encode() for name in names}
    recipe = catalog.save("m", MAIN).recipe
    kill = (
        'hub = Path(os.environ["HF_HUB_CACHE"])\n'
        f"sys.addaudithook(lambda event, args: {moment} and os.kill(os.getpid(), 9))"
    )
    assert pull_in_a_child(catalog, MAIN["checkpoint"], kill) == -9
    assert not catalog.is_downloaded(recipe)
    assert set(stored(tmp_path / "hub")) < set(catalog.removal("m").deleted)

    catalog.fetch(recipe)

    assert hub.bytes_sent == sum(map(len, hub.repos["org/m-GGUF"].values()))
    catalog.remove("m")
    assert stored(tmp_path / "hub") == []


@pytest.mark.parametrize("kind", ["split", "shared", "converted"])
def test_a_removal_that_stops_anywhere_can_be_run_again(hub, catalog, gguf_bytes, tmp_path, kind):
    names = [f"m-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)] + ["mmproj-f16.gguf"]
    published = {name: gguf_bytes + name.encode() for name in names}
    hub.repos["org/m"] = tiny_repo.repository() if kind == "converted" else published
    path = catalog.fetch(catalog.resolve("org/m:Q4_0").recipe).main_path
    if kind == "shared":
        move_to_the_shared_store(path)

    while files := catalog.removal("org/m:Q4_0").deleted:
        removal.carry_out(removal.Removal("org/m:Q4_0", files[:1], 0, ()))
        assert catalog.removal("org/m:Q4_0").deleted == files[1:]

    assert (catalog.local_ggufs(), stored(tmp_path / "hub")) == ([], [])


def test_a_file_too_large_for_http_is_freed(hub, catalog, gguf_bytes, tmp_path):
    hub.repos["org/m"], size = {"m-Q4_0.gguf": gguf_bytes}, 60 * 10**9
    hub.claimed_sizes["m-Q4_0.gguf"] = size
    sparse_xet = (
        "import foredraft.catalog.hub as hub\n"
        "def xet_get(incomplete_path, expected_size, **_):\n"
        "    head = Path(os.environ['HF_HUB_CACHE'], '../head')\n"
        "    incomplete_path.write_bytes(head.read_bytes())\n"
        "    os.truncate(incomplete_path, expected_size)\n"
        "hub.file_download.xet_get, hub.require_space = xet_get, lambda *_: None"
    )
    (tmp_path / "head").write_bytes(gguf_bytes)
    assert pull_in_a_child(catalog, "org/m:Q4_0", sparse_xet) == 0
    assert catalog.remove(catalog.resolve("org/m:Q4_0").id).size == size
    assert stored(tmp_path / "hub") == []


def test_a_shared_blob_stays_for_another_repository(catalog, pulled, gguf_bytes):
    shared = move_to_the_shared_store(pulled, "datasets--org--other")
    catalog.remove("m")
    assert (shared.read_bytes(), pulled.is_symlink()) == (gguf_bytes, False)


def test_without_links_a_file_is_stored_once(hub, catalog, gguf_bytes, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    hub.repos["org/m-GGUF"] = {"m-Q4_0.gguf": gguf_bytes}
    path = catalog.fetch(catalog.save("m", MAIN).recipe).main_path
    assert stored(tmp_path / "hub") == [path]
    # Version 0.1 left this second copy.
    shutil.copy(path, path.parents[2] / "blobs" / ("c" * 64))
    theirs = path.parents[2] / "blobs" / ("d" * 64)
    theirs.write_bytes(gguf_bytes[::-1])
    catalog.remove("m")
    assert stored(tmp_path / "hub") == [theirs]


def test_bundled_recipes_do_not_hold_each_others_files(hub, catalog, gguf_bytes, tmp_path):
    for size in ("1.7B", "135M"):
        hub.repos[f"HuggingFaceTB/SmolLM2-{size}-Instruct"] = {"m-Q4_0.gguf": gguf_bytes}
    catalog.fetch(catalog.find("smollm2-1.7b").recipe)
    assert "since smollm2-1.7b" in catalog.remove("smollm2-135m").kept[0]
    assert "since smollm2-135m" in catalog.remove("smollm2-1.7b").kept[0]
    catalog.remove("smollm2-135m")
    assert stored(tmp_path / "hub") == []


def test_a_pull_deletes_nothing_of_another_programs(hub, catalog, pulled, gguf_bytes):
    hub.repos["org/m-GGUF"] |= {"m-Q8_0.gguf": b"", "m-Q5_0.gguf": gguf_bytes}
    theirs = [Path(f"{pulled.resolve()}.incomplete"), pulled.with_name("m-Q8_0.gguf")]
    for path in theirs:
        path.write_bytes(b"not a GGUF")
        os.utime(path, (1, 1))
    catalog.fetch_checkpoint("org/m-GGUF:Q5_0")
    assert pull_in_a_child(catalog, "org/m-GGUF:Q8_0", "") == 1
    assert all(path.exists() for path in theirs)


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
    saved, foreign = folder / f"{'a' * 32}.kv", folder / "photo.jpg"
    for path in (saved, foreign):
        path.write_bytes(bytes(5000))
    catalog.remove("first")
    assert saved.exists()
    assert catalog.remove("last").size > 5000
    assert list(folder.iterdir()) == [foreign]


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
