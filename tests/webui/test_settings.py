"""The settings form, on the real engine."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.rpc import GIB, rpc_servers
from tests.support.server import Server, wait_until, write_recipe
from tests.support.tiny_projector import write_tiny_projector
from tests.webui.using import (
    hanging,
    model_card,
    open_settings,
    press,
    save,
    saved_recipe,
    status,
    visit,
)

pytestmark = pytest.mark.slow


def own_recipe(server, name, file="dense.gguf", **sections):
    write_recipe(server.home / "recipes", name, server.home / "models" / file, **sections)
    return saved_recipe(server, name)


def unfold(dialog, title):
    dialog.get_by_text(title, exact=True).click()


def expect_refusal(dialog, reason):
    dialog.get_by_role("button", name="Save").click()
    expect(dialog.locator(".closing").get_by_role("alert")).to_contain_text(reason)


def test_settings_that_an_unloaded_model_cannot_load_with_are_not_saved(page, tiny_server):
    before = own_recipe(tiny_server, "resting")
    served = status(tiny_server, "served")["pid"]
    visit(page, tiny_server)
    dialog = open_settings(page, "resting")
    unfold(dialog, "Advanced")
    dialog.get_by_label("Type").select_option("draft-mtp")
    expect_refusal(dialog, "“Type” draft-mtp needs MTP layers")

    dialog.get_by_label("Speculative mode").select_option("Custom Draft Model")
    head = tiny_server.home / "models" / "foreign-head.gguf"
    dialog.get_by_label("Draft model").select_option(str(head))
    expect_refusal(dialog, "does not fit dense.gguf")
    assert saved_recipe(tiny_server, "resting") == before
    assert status(tiny_server, "resting") is None
    assert status(tiny_server, "served")["pid"] == served


def test_a_draft_whose_file_is_gone_is_refused_and_can_be_detached(page, tiny_server):
    gone = {"draft_model": str(tiny_server.home / "models" / "gone.gguf")}
    before = own_recipe(tiny_server, "bereft", speculative_config=gone)
    visit(page, tiny_server)
    dialog = open_settings(page, "bereft")
    expect_refusal(dialog, "gone.gguf does not exist")
    assert saved_recipe(tiny_server, "bereft") == before
    dialog.get_by_label("Speculative mode").select_option("Auto (N-gram)")
    save(dialog)
    expect(model_card(page, "bereft").locator(".state")).to_have_text("on disk")


def test_a_bad_field_is_named_and_a_hidden_one_blocks_no_repair(page, tiny_server):
    own_recipe(tiny_server, "broken", speculative_config={"spec_type": "draft-mtp"})
    visit(page, tiny_server, "models")
    state = model_card(page, "broken").locator(".state")
    press(model_card(page, "broken"), "Load")
    expect(state).to_have_text("failed")
    dialog = open_settings(page, "broken")
    unfold(dialog, "Advanced")
    dialog.get_by_label("Longest draft").fill("2000")
    unfold(dialog, "Advanced")
    expect_refusal(dialog, "“Longest draft”: Value must be less than or equal to 1024")
    expect(dialog.get_by_label("Longest draft")).to_be_focused()
    dialog.get_by_label("Speculative mode").select_option("Disabled")
    save(dialog)
    assert saved_recipe(tiny_server, "broken")["speculative_config"] == {"spec_type": "none"}
    expect(state).to_have_text("on disk")


def test_a_list_of_types_survives_and_a_bad_bound_is_told_in_the_forms_words(page, tiny_server):
    config = {"spec_type": ["suffix", "ngram-mod"], "draft_device": "cpu", "draft_max": 8}
    write_recipe(tiny_server.home / "recipes", "listed", "org/x:Q4_0", speculative_config=config)
    visit(page, tiny_server)
    dialog = open_settings(page, "listed")
    expect(dialog).to_contain_text("cannot be tried yet")
    unfold(dialog, "Advanced")
    dialog.get_by_label("Shortest draft").fill("9")
    expect_refusal(dialog, "“Shortest draft” (9) is above “Longest draft” (8)")
    expect(dialog.get_by_role("alert")).not_to_contain_text("_")
    dialog.get_by_label("Shortest draft").fill("2")
    dialog.get_by_label("N-gram lookup length").fill("5")
    save(dialog)
    saved = saved_recipe(tiny_server, "listed")["speculative_config"]
    assert saved == config | {"draft_min": 2, "ngram_size_n": 5}


def test_sampling_and_bounds_apply_at_once_and_outlast_the_same_command(page, tiny_server):
    def written():
        body = {"model": "served", "messages": [{"role": "user", "content": "ba be"}]}
        return tiny_server.http.post("/v1/chat/completions", json=body).json()["usage"]

    tiny_server.http.post("/v1/load", json={"model_name": "served"})
    pid = status(tiny_server, "served")["pid"]
    visit(page, tiny_server)
    dialog = open_settings(page, "served")
    unfold(dialog, "Sampling")
    unfold(dialog, "Advanced")
    expect(dialog.get_by_label("Top-p")).to_have_attribute("placeholder", "1")
    dialog.get_by_label("Temperature").fill("0")
    dialog.get_by_label("Max tokens").fill("3")
    dialog.get_by_label("Longest draft").fill("5")
    press(dialog, "Save")
    expect(dialog).to_have_count(0)
    now = status(tiny_server, "served")
    assert (now["pid"], now["speculative_config"]["draft_max"]) == (pid, 5)
    assert written()["completion_tokens"] == 3

    dialog = open_settings(page, "served")
    dialog.get_by_label("Speculative mode").select_option("Disabled")
    save(dialog)
    tiny_server.stop()
    tiny_server.start()
    assert status(tiny_server, "served")["speculative_config"]["spec_type"] == "none"
    assert written()["completion_tokens"] == 3
    file = Path(tiny_server.command[-1])
    assert json.loads(file.read_text())["sampling"] == {"temperature": 0, "max_tokens": 3}


@pytest.fixture
def gpu(tiny_server):
    """A stand-in: one of ggml's RPC servers."""
    with rpc_servers(2 * GIB) as addresses:
        yield addresses
        tiny_server.http.post("/v1/unload", json={"model_name": "sparse"})


def test_the_picture_follows_the_form_and_the_load_matches_it(page, tiny_server, gpu):
    before = own_recipe(tiny_server, "sparse", "experts.gguf", options={"rpc_servers": gpu})
    visit(page, tiny_server)
    dialog = open_settings(page, "sparse")
    unfold(dialog, "Context and memory")
    picture = dialog.locator(".placement")

    def experts_on(device):
        return picture.get_by_role("group", name=device).locator(".bar [data-series=experts]")

    expect(picture).to_contain_text("A context of 1,024 tokens.")
    expect(experts_on("RPC0")).to_be_visible()
    expect(experts_on("CPU")).to_have_count(0)
    dialog.get_by_label("Context size").fill("512")
    dialog.get_by_label("Experts on the CPU").select_option("Those of the first layers")
    dialog.get_by_label("How many layers").fill("1")
    expect(picture).to_contain_text("The experts of 1 of")
    expect(picture).to_contain_text("A context of 512 tokens.")
    expect(experts_on("CPU")).to_be_visible()
    planned = picture.locator(".legend").all_text_contents()
    assert status(tiny_server, "sparse") is None
    save(dialog)
    options = saved_recipe(tiny_server, "sparse")["recipe_options"]
    assert options == before["recipe_options"] | {"ctx_size": 512, "cpu_moe_layers": 1}

    card = model_card(page, "sparse")
    press(card, "Load")
    expect(card.locator(".placement .legend")).to_have_text(planned)
    in_force = tiny_server.http.post("/v1/plan", json={"model_name": "sparse"}).json()
    assert in_force == status(tiny_server, "sparse")["info"]["placement"]


def test_a_stale_dialog_saves_only_what_was_changed_in_it(page, tiny_server):
    own_recipe(tiny_server, "shared")
    visit(page, tiny_server)
    dialog = open_settings(page, "shared")
    unfold(dialog, "Sampling")
    elsewhere = {"speculative_config": {"spec_type": "none"}}
    tiny_server.http.post("/v1/recipes", json={"model_name": "shared", **elsewhere})
    dialog.get_by_label("Temperature").fill("0.5")
    save(dialog)
    assert saved_recipe(tiny_server, "shared").items() >= elsewhere.items()
    assert saved_recipe(tiny_server, "shared")["sampling"] == {"temperature": 0.5}


def test_a_lost_answer_is_not_called_a_refusal(page, tiny_server):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    own_recipe(tiny_server, "unheard")
    visit(page, tiny_server)
    dialog = open_settings(page, "unheard")
    unfold(dialog, "Sampling")
    dialog.get_by_label("Temperature").fill("0.5")
    page.route("**/v1/recipes", lose_the_answer, times=1)
    press(dialog, "Save")
    expect(dialog.locator(".closing .notice")).to_contain_text("may or may not be saved")
    assert saved_recipe(tiny_server, "unheard")["sampling"] == {"temperature": 0.5}


def test_a_setting_that_the_command_overrides_says_so_even_once_saved(page, tiny_server, tmp_path):
    with Server(tmp_path, tiny_server.home / "models" / "dense.gguf", "-c", 512) as server:
        visit(page, server)
        for size in ("1", "256"):
            dialog = open_settings(page, "dense")
            expect(dialog).to_contain_text("command sets “Context size” (-c). A change to that")
            unfold(dialog, "Context and memory")
            dialog.get_by_label("Context size").fill(size)
            save(dialog)
            assert status(server, "dense")["info"]["context_size"] == int(size)


def test_a_model_gets_its_projector_by_the_files_name(page, tiny_server):
    (folder := tiny_server.home / "models" / "lenses").mkdir()
    projector = write_tiny_projector(folder).rename(folder / "lens.gguf")
    own_recipe(tiny_server, "blind")
    visit(page, tiny_server)
    dialog = open_settings(page, "blind")
    unfold(dialog, "Images")
    expect(dialog.locator("datalist")).to_contain_text("lens.gguf")
    dialog.get_by_label("Projector").fill("nonsense")
    expect_refusal(dialog, "“Projector”: 'nonsense' is not a checkpoint")
    dialog.get_by_label("Projector").fill("lens.gguf")
    save(dialog)
    expect(model_card(page, "blind")).to_contain_text("Reads images")
    assert saved_recipe(tiny_server, "blind")["checkpoints"]["mmproj"] == str(projector)


def test_a_save_that_is_running_does_not_undo_an_unload(page, keyed_server, hub, small_model):
    hub.repos["org/late-GGUF"] = {"late.gguf": hub.repos["org/eyes-GGUF"]["eyes.gguf"] + b"\0"}
    write_recipe(keyed_server.home / "recipes", "leaving", small_model)
    keyed_server.http.post("/v1/load", json={"model_name": "leaving"})
    visit(page, keyed_server)
    dialog, card = open_settings(page, "leaving"), model_card(page, "leaving")
    unfold(dialog, "Images")
    dialog.get_by_label("Projector").fill("org/late-GGUF:late.gguf")
    with page.expect_response(lambda r: r.url.endswith("/recipes")) as saving, hanging(hub):
        press(dialog, "Save and reload")
        press(dialog, "Close")
        expect(card).to_contain_text("Downloading late.gguf")
        press(card, "Unload")
        wait_until(lambda: status(keyed_server, "leaving")["state"] == "unloaded")
    assert saving.value.ok
    assert status(keyed_server, "leaving")["state"] == "unloaded"
    assert "late.gguf" in saved_recipe(keyed_server, "leaving")["checkpoints"]["mmproj"]
