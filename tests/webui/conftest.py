import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.catalog.mock_hub import MockHub
from tests.support.server import PATIENCE, PUPPET_ENGINE, Server, serve_model, write_recipe
from tests.support.tiny_heads import eagle3_head
from tests.support.tiny_models import WIDTH, tiny_model
from tests.webui.ggufs import write_gguf
from tests.webui.using import GUEST_KEY, KEY, MARKUP, THINKING_TEMPLATE, hub_variables


# Playwright keeps an event loop running in this thread, which other packages' tests must not meet.
@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """The test fails on a script error, a breach of the page's policy, or an `alert`."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(1000 * PATIENCE)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: faults.append(line.text) if _is_fault(line) else None)
        yield page
    assert faults == []


def _is_fault(line):
    # A refused request is logged too, and tests cause those on purpose.
    return line.type == "error" and not line.text.startswith("Failed to load resource")


@pytest.fixture(scope="package")
def real_server(browser, tmp_path_factory, small_model):
    """The real engine and model. It drafts and samples the same whatever this machine's timings."""
    home = tmp_path_factory.mktemp("real")
    (home / "models").mkdir()
    (home / "models" / "twin.gguf").symlink_to(small_model)
    sections = {
        "sampling": {"temperature": 0},
        "speculative_config": {"schedule": "fixed", "draft_max": 4},
    }
    options = {"batch_invariant": True, "ctx_size": 8192}
    with serve_model(home, small_model, sections=sections, options=options) as server:
        yield server


@pytest.fixture(scope="package")
def tiny_server(browser, tmp_path_factory):
    """The real engine on generated models, which load at once. It serves a recipe by its path."""
    home = tmp_path_factory.mktemp("tiny")
    (home / "models").mkdir()
    dense = tiny_model("llama").write(home / "models" / "dense.gguf")
    tiny_model("qwen3moe").write(home / "models" / "experts.gguf")
    eagle3_head(target_width=2 * WIDTH).write(home / "models" / "foreign-head.gguf")
    served = write_recipe(tmp_path_factory.mktemp("project"), "served", dense)
    with Server(home, served) as server:
        yield server


@pytest.fixture(scope="package")
def hub(tmp_path_factory, small_model):
    tiny = write_gguf(tmp_path_factory.mktemp("hub") / "tiny.gguf", "llama").read_bytes()
    with MockHub() as hub:
        hub.repos["org/tiny-GGUF"] = {"tiny-Q4_0.gguf": tiny}
        hub.repos["org/draft-GGUF"] = {"draft-Q4_0.gguf": small_model.read_bytes()}
        projector = write_gguf(tmp_path_factory.mktemp("hub") / "eyes.gguf", "clip").read_bytes()
        hub.repos["org/eyes-GGUF"] = {"eyes.gguf": projector}
        hub.repos["org/spare-GGUF"] = {"spare-Q4_0.gguf": tiny}
        hub.repos["maker/Otter-GGUF"] = {
            "README.md": b"",
            "Otter-Q4_K_M.gguf": tiny,
            "Otter-UD-Q2_K_XL.gguf": tiny,
            "BF16/Otter-BF16-00001-of-00002.gguf": tiny,
            "BF16/Otter-BF16-00002-of-00002.gguf": tiny,
            "mmproj-F16.gguf": projector,
        }
        hub.claimed_sizes |= {f"BF16/Otter-BF16-0000{n}-of-00002.gguf": 10**15 for n in (1, 2)}
        hub.repos["maker/Otter"] = {"model.safetensors": b""}
        hub.repos["strict/Otter-Large-GGUF"] = {"large-Q8_0.gguf": tiny}
        hub.gated.add("strict/Otter-Large-GGUF")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.resume.set()
        hub.shutdown()


@pytest.fixture(scope="package")
def keyed_server(browser, tmp_path_factory, small_model, hub):
    """The puppet engine, which says what it is told, behind an API key."""
    home = tmp_path_factory.mktemp("keyed")
    write_recipe(home / "recipes", MARKUP, small_model, labels=["degraded", MARKUP])
    write_recipe(home / "recipes", "refusing", small_model, labels=["refuse"])
    seeing = {"main": str(small_model), "mmproj": str(write_gguf(home / "eyes.gguf", "clip"))}
    write_recipe(home / "recipes", "seeing", small_model, checkpoints=seeing)
    write_recipe(home / "recipes", "remote", "org/tiny-GGUF:Q4_0")
    with serve_model(
        home,
        small_model,
        *("--api-key", GUEST_KEY, "--admin-key", KEY),
        options={"chat_template": THINKING_TEMPLATE},
        engine=PUPPET_ENGINE,
        api_key=KEY,
        env=hub_variables(hub),
    ) as server:
        yield server
