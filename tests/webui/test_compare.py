import pytest
from playwright.sync_api import expect

from tests.webui.using import press, sent_chats, visit

pytestmark = pytest.mark.slow

_SUMMARY = """async ({ ratio, passes, estimate, seconds, third }) => {
    const { summary } = await import("/ui/compare/summary.js");
    const run = (speed, passes, estimated_speedup) => ({
        tokensPerSecond: speed,
        tokenIds: Array(60).fill(7),
        passes: Array(passes),
        figures: { timings: { predicted_ms: 1000 * seconds }, speculation: { estimated_speedup } },
    });
    const runs = [run(10, 60, 1), run(10 * ratio, passes, estimate)];
    if (third) {
        runs.push(run(10 * third, 28, 2));
        runs[2].figures.speculation.by_drafter = { learned: { accepted_tokens: 9 } };
    }
    return summary(runs, {}).textContent;
}"""


def test_it_says_where_the_texts_part(page, keyed_server):
    def change_the_second_run(route):
        off = '"spec_type":"none"' in route.request.post_data
        route.continue_(post_data=route.request.post_data.replace("END", "cat" if off else "dog"))

    page.route("**/chat/completions", change_the_second_run)
    visit(page, keyed_server, "compare")
    page.get_by_label("Prompt", exact=True).fill("<<I see a END>>")
    page.get_by_role("button", name="Compare").dblclick()
    expect(page.locator(".summary")).to_contain_text("The texts differ from token 4.")
    expect(page.locator(".summary")).to_contain_text("too short to time")


def test_a_stopped_run_gives_no_ratio_and_the_prompt_outlasts_a_reload(page, keyed_server):
    visit(page, keyed_server, "compare")
    page.get_by_label("Prompt", exact=True).fill("[slow] [endless] <<la >>")
    page.get_by_label("Seed").fill("7")
    press(page, "Compare")
    expect(page.locator(".answer")).to_contain_text("la la")
    page.keyboard.press("Escape")
    expect(page.locator(".outcome")).to_contain_text("There is no comparison")
    page.reload()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("[slow] [endless] <<la >>")
    expect(page.get_by_label("Seed")).to_have_value("7")


def test_a_ratio_that_cannot_be_trusted_says_why(page, keyed_server):
    page.goto(keyed_server.url)
    for ratio, seconds, words in [
        (1.6, 3, "measured speedup"),
        (4.24, 3, "60 tokens in 33 passes can gain 1.84× at most."),
        (0.7, 3, "The server estimated 1.65×"),
        (1.6, 0.3, "too short to time"),
    ]:
        runs = {"ratio": ratio, "passes": 33, "estimate": 1.65, "seconds": seconds}
        said = page.evaluate(_SUMMARY, runs)
        assert words in said
        assert ("not reliable" in said) == (words != "measured speedup")


def test_the_third_run_has_its_own_figures_and_its_own_doubt(page, keyed_server):
    page.goto(keyed_server.url)
    runs = {"ratio": 1.6, "passes": 33, "estimate": 1.65, "seconds": 3}
    even, uneven = (page.evaluate(_SUMMARY, runs | {"third": third}) for third in (2, 1))
    assert "9 tokens. The third run took 28 passes against the second's 33, at 1.25×" in even
    assert "not reliable" not in even
    assert "Its time is not reliable" in uneven
    assert "measured speedup" in uneven


def test_a_third_run_reads_what_the_learned_drafter_knows(page, keyed_server):
    sent = sent_chats(page)
    visit(page, keyed_server, "compare")
    page.get_by_label("Prompt", exact=True).fill("<<Thrice over>>")
    page.get_by_label("Learned drafter").check()
    press(page, "Compare")
    expect(page.locator(".summary")).to_contain_text("The learned drafter supplied no token.")
    expect(page.locator(".summary")).not_to_contain_text("Other requests")
    assert sent[2] == sent[1] | {"use_history": "learned"}
    page.reload()
    expect(page.get_by_label("Learned drafter")).to_be_checked()
    expect(page.locator(".pair .answer")).to_have_text(["Thrice over"] * 3)


def test_the_result_outlasts_a_reload(page, keyed_server):
    visit(page, keyed_server, "compare")
    page.get_by_label("Prompt", exact=True).fill("<<Twice over>>")
    press(page, "Compare")
    shown = page.locator(".summary").inner_text()
    page.reload()
    expect(page.locator(".summary")).to_have_text(shown, use_inner_text=True)
    expect(page.locator(".pair .answer")).to_have_text(["Twice over"] * 2)
