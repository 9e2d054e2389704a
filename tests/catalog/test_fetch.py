import contextlib
import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from foredraft.catalog import fetch_job
from foredraft.catalog.checkpoint import HubCheckpoint
from foredraft.catalog.files.store import Store
from foredraft.contracts.errors import DownloadError
from tests.catalog import tiny_repo
from tests.support.server import wait_until

PULL = [sys.executable, "-m", "foredraft.cli.main", "pull"]


def test_a_published_gguf_downloads_with_progress_and_then_needs_no_network(
    hub, catalog, gguf_bytes
):
    hub.repos["org/m-GGUF"] = {"m-Q4_0.gguf": gguf_bytes, "m-Q8_0.gguf": b"other"}
    recipe, seen = catalog.resolve("org/m-GGUF:q4_0").recipe, []
    assert not catalog.is_downloaded(recipe)

    spec = catalog.fetch(recipe, seen.append)

    assert spec.main_path.read_bytes() == gguf_bytes
    assert (seen[0].done, seen[-1].done, seen[-1].total) == (0, len(gguf_bytes), len(gguf_bytes))
    hub.requests.clear()
    assert catalog.fetch(recipe) == catalog.locate(recipe) == spec
    assert [file.checkpoint for file in catalog.local_ggufs()] == ["org/m-GGUF:m-Q4_0.gguf"]
    assert hub.requests == []


def test_the_publishers_split_gguf_is_preferred_to_converting(hub, catalog, gguf_bytes):
    parts = [f"Q4_0/m-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.repos = {"org/m": tiny_repo.repository(), "org/m-GGUF": dict.fromkeys(parts, gguf_bytes)}

    path = catalog.fetch_checkpoint("org/m:Q4_0")

    assert path.as_posix().endswith(parts[0])
    assert [file.size for file in catalog.local_ggufs()] == [2 * len(gguf_bytes)]
    path.with_name(parts[1].split("/")[1]).unlink()
    assert catalog.locate_checkpoint("org/m:Q4_0") is None


@pytest.mark.parametrize(
    ("checkpoint", "fault", "cause"),
    [
        ("org/absent:Q4_0", None, r"org/absent \(HTTP 404\)"),
        ("org/m:Q5_0", None, "has no Q5_0 GGUF. Published: org/m:m-Q4_0.gguf"),
        ("org/m:m-Q4_0.gguf", "short", "should be of size"),
        ("org/m:cut.gguf", None, "is truncated"),
        ("org/m:huge.gguf", None, "disk is too full"),
    ],
)
def test_a_failed_download_names_its_cause_and_leaves_nothing(
    hub, catalog, gguf_bytes, checkpoint, fault, cause
):
    hub.repos["org/m"] = {"m-Q4_0.gguf": gguf_bytes, "cut.gguf": gguf_bytes[:-99], "huge.gguf": b""}
    hub.claimed_sizes["huge.gguf"] = 1 << 60
    hub.fault = fault

    with pytest.raises(DownloadError, match=cause):
        catalog.fetch_checkpoint(checkpoint)

    assert catalog.locate_checkpoint(checkpoint) is None
    assert catalog.local_ggufs() == []


@pytest.mark.parametrize("damaged", [False, True])
def test_a_cut_download_resumes_unless_its_first_part_is_damaged(
    hub, catalog, gguf_bytes, tmp_path, damaged
):
    hub.repos["org/m"] = {"m-Q4_0.gguf": gguf_bytes}
    hub.fault = "short"
    with pytest.raises(DownloadError):
        catalog.fetch_checkpoint("org/m:Q4_0")
    hub.fault = None
    if damaged:
        (partial,) = (tmp_path / "hub").glob("*/blobs/*.partial")
        partial.write_bytes(partial.read_bytes()[:-9] + bytes(9))
        with pytest.raises(DownloadError, match="first part was damaged"):
            catalog.fetch_checkpoint("org/m:Q4_0")

    assert catalog.fetch_checkpoint("org/m:Q4_0").read_bytes() == gguf_bytes
    assert hub.bytes_sent == len(gguf_bytes) * (1 + damaged)


def test_a_second_choice_resolves_offline_and_never_stands_in_for_a_published_file(
    hub, catalog, gguf_bytes
):
    names = ["m-UD-Q4_K_XL.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"]
    hub.repos["org/m-GGUF"] = dict.fromkeys(names, gguf_bytes)
    path = catalog.fetch_checkpoint("org/m-GGUF:Q4_K_XL")
    catalog.fetch_checkpoint("org/m-GGUF:UD-Q4_K_M")

    assert (path.name, catalog.locate_checkpoint("org/m-GGUF:Q4_K_XL")) == (names[0], path)
    assert catalog.locate_checkpoint("org/m-GGUF:Q4_K_M") is None


def test_a_disk_that_fills_meanwhile_is_named(tmp_path):
    full = OSError(errno.ENOSPC, "No space left on device")
    message = fetch_job.describe(full, HubCheckpoint("org/m"), Store(tmp_path, tmp_path))
    assert "the disk is full" in message
    assert str(tmp_path) in message


@pytest.mark.parametrize("victim", ["command", "downloader"])
def test_a_kill_during_a_download_leaves_no_file_in_use(hub, catalog, gguf_bytes, victim):
    hub.repos["org/m"] = {"m-Q4_0.gguf": gguf_bytes}
    hub.fault = "stall"
    with subprocess.Popen([*PULL, "org/m:Q4_0"], stderr=subprocess.PIPE, text=True) as command:
        assert hub.stalled.wait(120)
        (downloader,) = psutil.Process(command.pid).children()
        (command if victim == "command" else downloader).kill()
        errors = command.communicate(timeout=120)[1]
        with contextlib.suppress(psutil.NoSuchProcess):
            wait_until(lambda: downloader.status() == psutil.STATUS_ZOMBIE)

    assert victim == "command" or "killed by SIGKILL" in errors
    assert catalog.locate_checkpoint("org/m:Q4_0") is None
    hub.fault = None
    assert catalog.fetch_checkpoint("org/m:Q4_0").read_bytes() == gguf_bytes


def test_an_exception_from_the_callback_cancels(hub, catalog, gguf_bytes, tmp_path):
    hub.repos["org/m"] = {"m-Q4_0.gguf": gguf_bytes}
    hub.fault = "stall"

    def cancel(_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        catalog.fetch_checkpoint("org/m:Q4_0", cancel)

    assert {path.suffix for path in (tmp_path / "hub").glob("*/blobs/*")} <= {".partial"}
    assert catalog.local_ggufs() == []


def test_a_kill_during_a_conversion_leaves_no_file_in_use(hub, catalog):
    hub.repos["org/m"] = tiny_repo.repository()
    killed_while_quantizing = (
        "import os, sys; from pathlib import Path\n"
        "from foredraft.catalog import checkpoint, fetch_job\n"
        "from foredraft.catalog.files import store\n"
        "fetch_job.fetch(checkpoint.HubCheckpoint('org/m', quant='Q8_0'),"
        " store.Store(Path(sys.argv[1]), store.hub_cache_folder()),"
        " lambda at: at.stage == 'quantize' and at.done == 6 and os.kill(os.getpid(), 9))"
    )
    models = catalog.home / "models"
    killed = subprocess.run([sys.executable, "-c", killed_while_quantizing, models])
    assert killed.returncode == -9
    assert list(models.rglob("quantized"))
    assert catalog.local_ggufs() == []

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(catalog.fetch_checkpoint, ["org/m:Q8_0"] * 2)

    assert first == second
    assert [file.checkpoint for file in catalog.local_ggufs()] == ["org/m:Q8_0"]
    assert not list(models.rglob("*.partial"))
