import pytest
from playwright.sync_api import expect

from tests.support.server import serve_model, write_recipe
from tests.webui.ggufs import with_other_token, write_gguf
from tests.webui.using import (
    MARKUP,
    add_model,
    expect_in_sight,
    hub_variables,
    model_card,
    open_settings,
    press,
    save,
    saved_recipe,
    status,
    visit,
)

pytestmark = pytest.mark.slow


def test_models_load_and_unload_and_say_what_is_wrong(page, keyed_server):
    keyed_server.http.post("/v1/unload", json={"model_name": MARKUP})
    visit(page, keyed_server, "models")
    card = model_card(page, MARKUP)
    press(card, "Load")
    expect(card).to_contain_text("A GPU sits unused.")
    press(card, "Unload")
    expect(card.locator(".state")).to_have_text("on disk")
    expect(page.locator("main img")).to_have_count(0)

    card = model_card(page, "refusing")
    press(card, "Load")
    expect(card.locator(".state")).to_have_text("failed")
    expect(card.get_by_role("alert")).to_have_text("The puppet refuses to load.")


def test_a_draft_is_checked_before_it_can_be_saved(page, keyed_server, small_model):
    (keyed_server.home / "models").mkdir(exist_ok=True)
    stranger = with_other_token(small_model, keyed_server.home / "models" / "stranger.gguf")
    write_recipe(keyed_server.home / "recipes", "drafted", small_model)
    before = saved_recipe(keyed_server, "drafted")
    visit(page, keyed_server)
    dialog = open_settings(page, "drafted")
    dialog.get_by_label("Speculative mode").select_option("Custom Draft Model")
    dialog.get_by_label("Draft model").select_option(str(stranger))
    expect(dialog).to_contain_text("does not share the target's vocabulary")
    press(dialog, "Save")
    expect(dialog).to_contain_text("Nothing was saved")
    assert saved_recipe(keyed_server, "drafted") == before

    dialog.get_by_label("Draft model").select_option("By checkpoint name…")
    dialog.get_by_label("Checkpoint", exact=True).fill("org/draft-GGUF:Q4_0")
    press(dialog, "Download and check")
    expect(dialog).to_contain_text("Too large to help.")
    expect(dialog).to_contain_text("reads 100% as many weights")
    save(dialog)
    attached = {"spec_type": "auto", "draft_model": "org/draft-GGUF:Q4_0"}
    assert saved_recipe(keyed_server, "drafted") == before | {"speculative_config": attached}


def test_removing_says_what_goes_and_deletes_the_download(page, keyed_server):
    visit(page, keyed_server, "models")
    add_model(page, "org/spare-GGUF:Q4_0", "mistake")
    expect(model_card(page, "mistake").locator(".state")).to_have_text("on disk")
    [file] = (keyed_server.home / "hub").rglob("spare-Q4_0.gguf")
    card, dialog = model_card(page, "mistake"), page.get_by_role("dialog")
    press(card, "Remove")
    expect(dialog).to_contain_text("mistake.json")
    press(dialog, "Cancel")
    assert file.exists()
    press(card, "Remove")
    press(dialog, "Remove")
    expect(card).to_have_count(0)
    assert not file.exists()


def test_a_discovered_model_shows_its_source_and_can_be_hidden_and_shown(page, keyed_server):
    (keyed_server.home / "models").mkdir(exist_ok=True)
    file = write_gguf(keyed_server.home / "models" / "found.gguf", "llama")
    visit(page, keyed_server, "models")
    card = model_card(page, "found")
    expect(card).to_contain_text("Found in Foredraft's models folder")
    press(card, "Hide")
    press(page.get_by_role("dialog"), "Hide")
    expect(card).to_have_count(0)
    assert file.exists()
    page.get_by_text("1 hidden model").click()
    press(page, "Show found")
    expect(card).to_be_focused()


def test_a_file_is_added_by_its_bare_name_and_its_dead_card_can_go(page, keyed_server):
    (keyed_server.home / "models").mkdir(exist_ok=True)
    brought = write_gguf(keyed_server.home / "models" / "brought.gguf", "llama")
    visit(page, keyed_server, "models")
    add_model(page, "brought.gguf", "zebra")
    card = model_card(page, "zebra")
    expect(card.locator(".state")).to_have_text("on disk")
    expect_in_sight(card.locator("h2"))

    brought.unlink()
    page.reload()
    expect(card.locator(".state")).to_have_text("file missing")
    expect(card.get_by_role("button", name="Download")).to_have_count(0)
    press(card, "Remove")
    press(page.get_by_role("dialog"), "Remove")
    expect(card).to_have_count(0)


def test_a_recipe_that_was_mended_by_hand_is_no_longer_failed(page, keyed_server, small_model):
    write_recipe(keyed_server.home / "recipes", "mended", small_model, labels=["refuse"])
    visit(page, keyed_server, "models")
    card = model_card(page, "mended")
    press(card, "Load")
    expect(card.locator(".state")).to_have_text("failed")
    write_recipe(keyed_server.home / "recipes", "mended", small_model)
    page.reload()
    expect(card.locator(".state")).to_have_text("on disk")


def test_the_budget_shows_a_pinned_model_and_bounds_what_fits(page, tiny_server, hub, tmp_path):
    hub.repos["org/wide-GGUF"] = {"wide-Q2_K.gguf": b"", "wide-Q8_0.gguf": b""}
    hub.claimed_sizes |= {"wide-Q2_K.gguf": 10**8, "wide-Q8_0.gguf": 6 * 10**8}
    model = tiny_server.home / "models" / "dense.gguf"
    with serve_model(tmp_path, model, "--memory-budget-mb", 500, env=hub_variables(hub)) as server:
        pid = status(server, "small")["pid"]
        visit(page, server, "models")
        card, budget = model_card(page, "small"), page.locator(".budget")
        expect(budget).to_contain_text("of 524 MB in use")
        press(card, "Pin")
        expect(budget).to_contain_text("pinned")
        assert saved_recipe(server)["pinned"] is True
        assert status(server, "small")["pid"] == pid
        page.get_by_label("Hugging Face checkpoint").fill("org/wide-GGUF")
        expect(page.locator(".fit")).to_contain_text(["Fits in memory", "Too large for the memory"])
        press(card, "Unpin")
        expect(budget).not_to_contain_text("pinned")
