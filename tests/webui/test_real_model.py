"""Chromium, the real server and SmolLM2-135M."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.server import serve_model
from tests.webui.ggufs import write_gguf
from tests.webui.using import (
    MARKUP,
    REPEAT,
    chat,
    expect_in_sight,
    figure,
    go,
    new_chat,
    open_settings,
    option,
    press,
    save,
    saved_recipe,
    sent_chats,
    start_reply,
    visit,
)

pytestmark = pytest.mark.slow


def last_request(server):
    return server.http.get("/v1/stats").json()["recent"][-1]


def sources(reply):
    return set(reply.locator(".sources b").all_inner_texts())


def test_a_reply_shows_the_servers_figures_and_each_tokens_source(page, real_server):
    visit(page, real_server)
    reply = chat(page, REPEAT, 24)
    request = last_request(real_server)
    speculation = request["speculation"]
    assert speculation["accepted_tokens"] > 0
    for name, value, rounding in [
        ("speed", request["timings"]["predicted_per_second"], 0.5),
        ("overhead", 100 * speculation["overhead_ratio"], 0.5),
        ("acceptance", 100 * speculation["acceptance_rate"], 0.5),
        ("speedup", speculation["estimated_speedup"], 0.005),
    ]:
        assert figure(reply, name) == pytest.approx(value, abs=rounding * 1.01)
    # An accepted end token is counted by the server, but is no part of the text.
    drafted = int(reply.locator(".sources [data-source=suffix] .amount").inner_text())
    assert speculation["accepted_tokens"] - drafted in (0, 1)

    drafted_token = reply.locator(".token[data-source=suffix]").first
    expect(drafted_token).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    drafted_token.hover()
    expect(reply.locator(".passes .lit")).to_contain_text("copied from earlier text")
    option(page, "Colour by source").uncheck()
    expect(drafted_token).to_have_css("background-color", "rgba(0, 0, 0, 0)")

    go(page, "Charts")
    for chart in ("Speed of", "Overhead of", "Acceptance by position", "Cost curve"):
        expect(page.get_by_role("img", name=chart)).to_be_visible()
    speeds = page.get_by_role("img", name="Speed of").locator(".column")
    drawn = speeds.count()
    real_server.http.post("/v1/completions", json={"prompt": "One, two,", "max_tokens": 3})
    expect(speeds).to_have_count(drawn + 1)


def test_a_long_prompt_shows_its_progress_and_the_next_turn_its_cached_tokens(page, real_server):
    visit(page, real_server)
    page.evaluate(
        """() => new MutationObserver(() => {
            window.prefill ??= document.querySelector(".prefill:has(progress)")?.textContent;
        }).observe(document.body, { subtree: true, childList: true })"""
    )
    chat(page, " ".join(map(str, range(200))), 2)
    timings = last_request(real_server)["timings"]
    total = timings["cache_n"] + timings["prompt_n"]
    assert re.match(rf"Reading the prompt: \d+ of {total} tokens", page.evaluate("prefill"))
    reply = chat(page, "Go on.")
    cached = last_request(real_server)["timings"]["cache_n"]
    assert cached >= total
    expect(reply.locator(".prompt")).to_contain_text(f"Cached {cached}")


def test_figures_and_charts_move_while_a_reply_runs(page, real_server):
    def never_end(route):
        endless = {"ignore_eos": True}
        route.continue_(post_data=json.dumps(route.request.post_data_json | endless))

    page.route("**/chat/completions", never_end)
    visit(page, real_server)
    reply = start_reply(page, REPEAT)
    expect(reply.locator("[data-figure=acceptance]")).to_contain_text("%")
    go(page, "Charts")
    expect(page.get_by_role("img", name="Now:").locator(".column").first).to_be_visible()
    expect(page.get_by_role("img", name="Speed of")).to_be_visible()
    stats = real_server.http.get("/v1/stats").json()
    assert [each["timings"]["predicted_n"] > 0 for each in stats["running"]] == [True]
    go(page, "Chat")
    press(page, "Stop")
    expect(reply.locator(".verdict")).to_be_visible()


def test_markup_from_the_model_stays_text(page, real_server):
    def force_markup(route):
        schema = {"name": "markup", "schema": {"const": MARKUP}}
        forced = {"response_format": {"type": "json_schema", "json_schema": schema}}
        route.continue_(post_data=json.dumps(route.request.post_data_json | forced))

    page.route("**/chat/completions", force_markup)
    visit(page, real_server)
    expect(chat(page, "Hi").locator(".answer")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_compare_runs_the_same_request_off_and_on_without_caches(page, real_server):
    sent = sent_chats(page)
    visit(page, real_server, "compare")
    view = page.locator(".compare")
    view.get_by_label("Prompt").fill(REPEAT)
    view.get_by_label("Max tokens").fill("16")
    view.get_by_label("Temperature").fill("0.7")
    press(view, "Compare")
    expect(view.locator(".summary")).to_contain_text("The texts match")
    expect(view.locator(".summary")).not_to_contain_text("Other requests")

    off, on = sent
    assert off == on | {"speculative_config": {"spec_type": "none"}}
    assert (on["seed"], on["cache_prompt"], on["use_history"]) == (1, False, False)
    plain, drafted = [
        each["timings"] for each in real_server.http.get("/v1/stats").json()["recent"][-2:]
    ]
    assert plain["draft_n"] == plain["cache_n"] == drafted["cache_n"] == 0 < drafted["draft_n"]
    ratio = drafted["predicted_per_second"] / plain["predicted_per_second"]
    assert figure(view, "ratio") == pytest.approx(ratio, abs=0.0051)


def test_settings_that_fail_to_load_leave_the_old_ones_serving(page, real_server):
    write_gguf(real_server.home / "models" / "hollow.gguf", "eagle3")
    before = saved_recipe(real_server)
    visit(page, real_server)
    dialog = open_settings(page)
    dialog.get_by_label("Speculative mode").select_option("Custom Draft Model")
    dialog.get_by_label("Draft model").select_option(
        str(real_server.home / "models" / "hollow.gguf")
    )
    expect(dialog).to_contain_text("Its fit is checked when the model loads")
    press(dialog, "Save and reload")
    expect(dialog.get_by_role("alert")).to_contain_text("The old settings go on serving")
    assert saved_recipe(real_server) == before
    press(dialog, "Close")
    go(page, "Chat")
    assert "suffix" in sources(chat(page, REPEAT, 12))


def test_each_mode_is_saved_takes_effect_and_outlasts_a_restart(page, real_server):
    before = saved_recipe(real_server)
    twin = str(real_server.home / "models" / "twin.gguf")

    def choose(mode):
        dialog = open_settings(page)
        dialog.get_by_label("Speculative mode").select_option(mode)
        return dialog

    def ask(prompt):
        go(page, "Chat")
        new_chat(page)
        return chat(page, prompt, 12)

    visit(page, real_server)
    save(choose("Disabled"))
    reply = ask(REPEAT)
    assert (sources(reply), figure(reply, "speedup")) == ({"model"}, 1)
    expect(reply).to_contain_text("Speculation is off")

    dialog = choose("Custom Draft Model")
    dialog.get_by_label("Draft model").select_option(twin)
    expect(dialog).to_contain_text("shares the model's vocabulary")
    dialog.get_by_text("Advanced").click()
    dialog.get_by_label("Longest draft").fill("3")
    save(dialog)
    changed = {"spec_type": "auto", "draft_model": twin, "schedule": "fixed", "draft_max": 3}
    assert saved_recipe(real_server) == before | {"speculative_config": changed}

    real_server.stop()
    expect(page.locator("#banner")).to_have_text("The server cannot be reached.")
    expect(page.locator(".model-bar .light")).to_have_attribute("data-state", "unknown")
    go(page, "Chat")
    expect_in_sight(chat(page, "Still there?").get_by_role("alert"))
    real_server.start()
    visit(page, real_server)
    expect(page.locator(".model-bar button")).to_have_text("Custom Draft Model")
    reply = ask("Name three colours.")
    assert "draft-simple" in sources(reply)
    ink = "element => getComputedStyle(element).getPropertyValue('--ink')"
    drafted = reply.locator(".token[data-source=draft-simple]").first
    expect(drafted).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    assert "#8660e8" in drafted.evaluate(ink)
    assert reply.locator(".sources [data-source=draft-simple]").evaluate(ink) == drafted.evaluate(
        ink
    )

    dialog = open_settings(page)
    expect(dialog.get_by_label("Draft model")).to_have_value(twin)
    dialog.get_by_label("Speculative mode").select_option("Auto (N-gram)")
    save(dialog)
    assert "draft_model" not in saved_recipe(real_server)["speculative_config"]
    assert sources(ask(REPEAT)) - {"learned"} == {"model", "suffix"}


def test_a_reasoning_models_thoughts_fold_away_before_its_answer(page, reasoning_model, tmp_path):
    sections = {"sampling": {"temperature": 0, "reasoning_budget": 12}}
    with serve_model(tmp_path, reasoning_model, sections=sections) as server:
        sent = sent_chats(page)
        visit(page, server)
        reply = start_reply(page, "What is 2 + 3?", 24)
        expect(reply.locator(".reasoning .token").first).to_be_attached()
        expect(reply).to_have_attribute("aria-busy", "false")
        expect(reply.locator(".answer .token").first).to_be_visible()
        expect(reply.locator(".reasoning .markdown")).to_be_hidden()
        expect(reply.locator(".text")).not_to_contain_text("think>")
        thoughts = reply.locator(".reasoning .token").first.text_content()
        chat(page, "Thanks.", 1)
        assert sent[-1]["messages"][1]["reasoning_content"].startswith(thoughts)
