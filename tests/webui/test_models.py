from playwright.sync_api import expect

from tests.support.server import write_recipe
from tests.webui.ggufs import with_other_token, write_gguf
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
    expect(dialog).to_contain_text("Too large to help.")
    expect(dialog).to_contain_text("reads 100% as many weights")
    save(dialog)
    attached = {"spec_type": "auto", "draft_model": "org/draft-GGUF:Q4_0"}
    assert saved_recipe(keyed_server, "drafted") == before | {"speculative_config": attached}


def add(page, checkpoint, name=""):
    page.get_by_label("Hugging Face checkpoint").fill(checkpoint)
    page.get_by_label("Name", exact=True).fill(name)
    press(page, "Add")
    return page.locator(".add-model .notice")


def test_add_refuses_what_would_not_be_a_new_model(page, keyed_server):
    (keyed_server.home / "models").mkdir(exist_ok=True)
    head = write_gguf(keyed_server.home / "models" / "head.gguf", "eagle3")
    before = set((keyed_server.home / "recipes").iterdir())
    visit(page, keyed_server, "models")
    for checkpoint, name, reason in [
        (str(head), "default", "default"),
        ("org/spare-GGUF:Q4_0", "Small", "The name Small is taken"),
        ("org/tiny-GGUF:q4_0", "", "already has this checkpoint"),
        ("org/eyes-GGUF:eyes.gguf", "", "is an image projector, not a model"),
        (str(head), "", "is a draft head, not a model"),
    ]:
        said = add(page, checkpoint, name)
        expect(said).to_contain_text(reason)
        expect(said).to_have_attribute("data-tone", "bad")
    assert set((keyed_server.home / "recipes").iterdir()) == before


def test_removing_says_what_goes_and_deletes_the_download(page, keyed_server):
    visit(page, keyed_server, "models")
    expect(add(page, "org/spare-GGUF:Q4_0", "mistake")).to_have_text("Added mistake.")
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


def test_a_file_in_the_models_folder_is_offered_and_its_dead_card_can_go(page, keyed_server):
    (keyed_server.home / "models").mkdir(exist_ok=True)
    brought = write_gguf(keyed_server.home / "models" / "brought.gguf", "llama")
    write_gguf(keyed_server.home / "models" / "lens.gguf", "clip")
    visit(page, keyed_server, "models")
    expect(page.locator(".offers")).to_contain_text("brought.gguf")
    expect(page.locator(".offers")).not_to_contain_text("lens.gguf")
    press(page, "Add brought.gguf")
    card = model_card(page, "brought")
    expect(card.locator(".state")).to_have_text("on disk")
    expect(page.locator(".offers")).not_to_contain_text("brought.gguf")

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
