"""Finding a model on a Hub on loopback, and downloading it."""

import re

import pytest
from playwright.sync_api import expect

from tests.webui.ggufs import write_gguf
from tests.webui.using import (
    add_model,
    expect_in_sight,
    hanging,
    model_card,
    press,
    visit,
)


def search(page, words):
    page.get_by_label("Search Hugging Face").fill(words)
    press(page, "Search")
    return page.locator(".found")


def test_a_search_leads_to_each_quantizations_size_and_fit_and_to_a_model(page, keyed_server, hub):
    visit(page, keyed_server, "models")
    expect(search(page, "no such thing")).to_contain_text("No repository of GGUFs matches")
    found = search(page, "otter gguf")
    expect(found.locator("li b")).to_have_text(["maker/Otter-GGUF", "strict/Otter-Large-GGUF"])
    found.get_by_text("maker/Otter-GGUF").click()
    expect(found.locator(".quantizations b")).to_have_text(["Q4_K_M", "UD-Q2_K_XL", "BF16"])
    expect(found.locator(".size")).to_have_text(["17 kB", "17 kB", "2000000.0 GB"])
    expect(found.locator(".fit")).to_contain_text(["Fits in memory", "Fits in memory", "Too large"])
    assert not any("Otter" in name for name in hub.downloads)

    press(found, "Download Q4_K_M")
    card = model_card(page, "maker/Otter-GGUF:Q4_K_M")
    expect(card.locator(".state")).to_have_text("on disk")
    expect(card).to_contain_text("Reads images")
    expect_in_sight(card.locator("h2"))


@pytest.mark.slow
def test_a_pasted_url_shows_its_file_among_the_others_and_is_added(page, keyed_server):
    url = "https://huggingface.co/maker/Otter-GGUF/resolve/main/Otter-UD-Q2_K_XL.gguf?download=true"
    visit(page, keyed_server, "models")
    page.get_by_label("Hugging Face checkpoint").fill("https://huggingface.co/maker/Otter")
    expect(page.locator(".found h3")).to_have_text("maker/Otter-GGUF")
    page.get_by_label("Hugging Face checkpoint").fill(url)
    expect(page.locator(".found [aria-current] b")).to_have_text("UD-Q2_K_XL")
    add_model(page, url, "pasted")
    expect(model_card(page, "pasted").locator(".state")).to_have_text("on disk")
    expect(model_card(page, "pasted")).to_contain_text("maker/Otter-GGUF:Otter-UD-Q2_K_XL.gguf")


@pytest.mark.slow
def test_a_gated_repository_says_so_before_and_after_a_try(page, keyed_server):
    visit(page, keyed_server, "models")
    found = search(page, "otter large")
    found.get_by_text("gated").click()
    expect(found).to_contain_text("Accept its terms on Hugging Face")
    expect(found.get_by_role("button", name="Download Q8_0")).to_be_disabled()
    press(found, "Back to the results")
    expect(found.locator("li b")).to_have_text("strict/Otter-Large-GGUF")

    add_model(page, "strict/Otter-Large-GGUF:Q8_0")
    failed = page.locator(".not-added")
    expect(failed).to_contain_text("is gated")
    page.reload()
    press(failed, "Discard")
    expect(failed).to_have_count(0)


@pytest.mark.slow
def test_a_download_that_hangs_outlasts_a_reload_and_can_be_cancelled(page, keyed_server, hub):
    hub.repos["org/slow-GGUF"] = {"slow-Q4_0.gguf": hub.repos["org/tiny-GGUF"]["tiny-Q4_0.gguf"]}
    visit(page, keyed_server, "models")
    known, new = model_card(page, "remote"), model_card(page, "slow")
    with hanging(hub):
        press(known, "Download")
        add_model(page, "org/slow-GGUF:Q4_0", "slow")
        expect(new).to_contain_text("Downloading slow-Q4_0.gguf")
        page.reload()
        expect(known).to_contain_text("Downloading tiny-Q4_0.gguf")
        expect(known.get_by_role("progressbar")).to_be_visible()
        press(new, "Cancel")
        expect(new).to_have_count(0)
    expect(known.locator(".state")).to_have_text("on disk")
    assert not list((keyed_server.home / "hub").rglob("*.partial"))


@pytest.mark.slow
def test_add_refuses_in_the_forms_words_what_would_not_be_a_new_model(page, keyed_server):
    (keyed_server.home / "models").mkdir(exist_ok=True)
    head = write_gguf(keyed_server.home / "models" / "head.gguf", "eagle3")
    before = set((keyed_server.home / "recipes").iterdir())
    visit(page, keyed_server, "models")
    for checkpoint, name, reason in [
        (str(head), "default", '“Name”: "default" stands for'),
        ("nonsense", "named", "“Checkpoint”: 'nonsense' is not a checkpoint"),
        ("nonsense", "", 'The model "nonsense" does not exist.'),
        ("x" * 600, "", "Invalid “Checkpoint”"),
        ("absent.gguf", "", "No file named absent.gguf"),
        ("org/spare-GGUF:Q4_0", "Small", "The name Small is taken"),
        ("org/tiny-GGUF:q4_0", "", "already has this checkpoint"),
        ("org/eyes-GGUF:eyes.gguf", "", "not a model. Choose it in its model's Settings."),
        (str(head), "", "is a draft head, not a model"),
    ]:
        add_model(page, checkpoint, name)
        said = page.get_by_role("alert").filter(has_text=reason)
        expect(said).not_to_contain_text(re.compile(r"/v1/|`|checkpoints\.|model_name"))
    assert set((keyed_server.home / "recipes").iterdir()) == before
    while (failed := page.locator(".not-added")).count():
        left = failed.count() - 1
        press(failed.first, "Discard")
        expect(failed).to_have_count(left)
