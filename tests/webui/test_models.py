from playwright.sync_api import expect

from tests.support.server import write_recipe
from tests.webui.ggufs import with_other_token
from tests.webui.using import MARKUP, model_card, open_settings, press, save, saved_recipe, visit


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


def test_a_download_shows_its_progress(page, keyed_server, hub):
    hub.fault = "stall"
    visit(page, keyed_server, "models")
    card = model_card(page, "remote")
    press(card, "Download")
    expect(card).to_contain_text("Downloading tiny-Q4_0.gguf")
    expect(card.get_by_role("progressbar")).to_be_visible()
    hub.fault = None
    hub.resume.set()
    expect(card.locator(".state")).to_have_text("on disk")

    page.get_by_label("Hugging Face checkpoint").fill("org/tiny-GGUF:Q4_0")
    page.get_by_label("Name", exact=True).fill("added")
    press(page, "Add")
    expect(model_card(page, "added").locator(".state")).to_have_text("on disk")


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
    expect(dialog).to_contain_text("Compatible.")
    save(dialog)
    attached = {"spec_type": "auto", "draft_model": "org/draft-GGUF:Q4_0"}
    assert saved_recipe(keyed_server, "drafted") == before | {"speculative_config": attached}


def test_a_list_of_types_survives_a_save_and_a_bad_bound_is_explained(page, keyed_server):
    config = {"spec_type": ["suffix", "ngram-mod"], "draft_device": "cpu", "draft_max": 8}
    write_recipe(keyed_server.home / "recipes", "listed", "org/x:Q4_0", speculative_config=config)
    visit(page, keyed_server)
    dialog = open_settings(page, "listed")
    dialog.get_by_text("Advanced").click()
    dialog.get_by_label("Shortest draft").fill("9")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_contain_text("draft_min (9) is above draft_max (8)")
    dialog.get_by_label("Shortest draft").fill("2")
    dialog.get_by_label("N-gram lookup length").fill("5")
    save(dialog)
    saved = saved_recipe(keyed_server, "listed")["speculative_config"]
    assert saved == config | {"draft_min": 2, "ngram_size_n": 5}
