"""The Requests and Charts views, for requests that other clients send."""

import pytest
from playwright.sync_api import expect

from tests.webui.using import GUEST_KEY, REPEAT, go, visit


def ask(server, text, key=None, **fields):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body = {"messages": [{"role": "user", "content": text}], **fields}
    return server.http.post("/v1/chat/completions", json=body, headers=headers).json()


def test_each_request_has_its_keys_name_and_a_guest_sees_only_its_own(page, keyed_server):
    ask(keyed_server, "<<One>>", GUEST_KEY)
    ask(keyed_server, "<<One two three>>", max_tokens=2)
    visit(page, keyed_server, "requests")
    rows = page.locator(".request")
    expect(rows.first.locator(".who b")).to_have_text("key-2")
    expect(rows.first).to_contain_text("hit its limit")
    expect(rows.first.locator(".legend").first).to_contain_text("Prefill 10 msDecoding 20 ms")
    page.get_by_label("Of the key").select_option("key-1")
    expect(rows.first.locator(".output")).to_contain_text("1 out")
    expect(rows.filter(has_text="key-2")).to_have_count(0)

    guest = page.context.new_page()
    visit(guest, keyed_server, "requests", key=GUEST_KEY)
    expect(guest.locator(".request")).to_have_count(rows.count())


@pytest.mark.slow
def test_charts_count_what_was_written_before_they_were_opened(page, keyed_server):
    ask(keyed_server, "<<Just before the page was opened>>")
    visit(page, keyed_server, "charts")
    assert page.get_by_role("img", name="Now:").locator(".column").count() > 0


@pytest.mark.slow
def test_nothing_is_said_to_run_on_a_server_that_is_gone(page, keyed_server):
    body = {"prompt": "[slow] [endless] <<la >>", "stream": True, "max_tokens": 900}
    visit(page, keyed_server, "requests")
    with keyed_server.http.stream("POST", "/v1/completions", json=body):
        expect(page.get_by_text("Now 1 running")).to_be_visible()
        page.route("**/v1/stats*", lambda route: route.abort())
        expect(page.locator("#banner")).to_contain_text("cannot be reached")
    for view in ("Requests", "Charts"):
        go(page, view)
        shown = page.locator("main > :visible")
        expect(shown).to_contain_text("when the server last answered")
        expect(shown).not_to_contain_text("running")
        expect(shown).not_to_contain_text("Nothing was written")


@pytest.mark.slow
def test_a_row_shows_the_cached_share_the_miss_and_the_speculation(page, real_server):
    def send(system):
        messages = [{"role": "system", "content": system}]
        messages += [{"role": "user", "content": " ".join([REPEAT] * 6)}]
        return ask(real_server, "", messages=messages, max_tokens=16)

    rules = "You are a careful agent, and you keep to the rules. " * 8
    send(f"{rules}It is Monday.")
    reply = send(f"{rules}It is Friday.")
    timings, speculation = reply["timings"], reply["speculation"]
    visit(page, real_server, "requests")
    row = page.locator(".request").first
    share = timings["cache_n"] / reply["usage"]["prompt_tokens"]
    expect(row).to_contain_text(f"{share:.0%} cached")
    expect(row).to_contain_text(f"{timings['cache_miss']['tokens']} tokens computed again")
    expect(row).to_contain_text("changed the prompt in messages[0]")
    expect(row).to_contain_text(f"{speculation['estimated_speedup']:.2f}× speedup")
    prefill, decoding = (
        row.locator(f".bar [data-series={name}]").bounding_box()["width"]
        for name in ("prefill", "decoding")
    )
    wanted = prefill * timings["predicted_ms"] / timings["prompt_ms"]
    assert decoding == pytest.approx(wanted, rel=0.1, abs=2)
    row.locator("summary").click()
    expect(row).to_contain_text("draft tokens accepted")

    endless = {"prompt": "One", "stream": True, "ignore_eos": True, "max_tokens": 8000}
    with real_server.http.stream("POST", "/v1/completions", json=endless):
        expect(row).to_contain_text("running")
    expect(row).to_contain_text("stopped")
