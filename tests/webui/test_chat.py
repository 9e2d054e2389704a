import pytest
from playwright.sync_api import expect

from tests.webui.using import MARKUP, chat, press, start_reply, visit


def test_reasoning_folds_away_and_the_answer_is_markdown(page, keyed_server):
    visit(page, keyed_server)
    reply = chat(page, "<<<think>Hmm, 🦊.</think>\n\n# Foxes 🦊\n\n- **one**\n- `two`>>")
    expect(reply.locator(".answer h3")).to_have_text("Foxes 🦊")
    expect(reply.locator(".answer li strong .token")).to_have_text("one")
    expect(reply.locator(".reasoning .markdown")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.locator(".reasoning .markdown")).to_have_text("Hmm, 🦊.", use_inner_text=True)


def test_markup_in_a_prompt_a_reply_and_a_models_name_stays_text(page, keyed_server):
    visit(page, keyed_server)
    page.get_by_label("Model", exact=True).select_option(MARKUP)
    said = f"{MARKUP} <script>alert(2)</script> [x](javascript:alert(3))"
    reply = chat(page, f"<<{said}>>")
    expect(reply.locator("h2")).to_have_text(MARKUP)
    expect(reply.locator(".answer")).to_have_text(said)
    page.locator(".model-bar button").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"Settings of {MARKUP}")
    expect(page.locator(":is(main, dialog) :is(img, script, a)")).to_have_count(0)


def test_stop_keeps_the_text_and_frees_the_model(page, keyed_server):
    stopped = keyed_server.metric("foredraft_request_success_total", finished_reason="abort")
    visit(page, keyed_server)
    reply = start_reply(page, "[slow] [endless] <<on and >>")
    expect(reply.locator(".answer")).to_contain_text("on and on and")
    press(page, "Stop")
    expect(reply).to_contain_text("Stopped.")
    expect(reply.locator(".answer")).to_contain_text("on and on and")
    press(page, "New chat")
    expect(chat(page, "<<Again>>").locator(".answer")).to_have_text("Again")
    aborted = keyed_server.metric("foredraft_request_success_total", finished_reason="abort")
    assert aborted == stopped + 1


def test_a_refused_prompt_is_explained_and_given_back(page, keyed_server):
    visit(page, keyed_server)
    long = "word " * 2000
    expect(chat(page, long).get_by_role("alert")).to_contain_text("maximum context length is 1024")
    expect(page.get_by_label("Message")).to_have_value(long)
    expect(chat(page, "<<Fine>>").locator(".answer")).to_have_text("Fine")


@pytest.mark.parametrize(
    ("speedup", "sentence"),
    [
        (2.0, "Speculation is paying: about 50% less time."),
        (1.0, "Speculation is not paying here, and costs next to nothing."),
        (0.8, "Speculation is not paying: this took about 25% longer"),
    ],
)
def test_a_sentence_says_whether_speculation_pays(page, keyed_server, speedup, sentence):
    page.goto(keyed_server.url)
    said = page.evaluate(
        """async (speculation) => {
            const { verdict } = await import("/ui/reply/figures.js");
            return verdict(speculation, true).textContent;
        }""",
        {"drafts": 9, "acceptance_rate": 0.2, "estimated_speedup": speedup},
    )
    assert said.startswith(sentence)


def test_compare_says_where_the_texts_part(page, keyed_server):
    def change_the_second_run(route):
        off = '"spec_type":"none"' in route.request.post_data
        route.continue_(post_data=route.request.post_data.replace("END", "cat" if off else "dog"))

    page.route("**/chat/completions", change_the_second_run)
    visit(page, keyed_server, "compare")
    page.get_by_label("Prompt", exact=True).fill("<<I see a END>>")
    press(page, "Compare")
    expect(page.locator(".summary")).to_contain_text("The texts differ from token 4.")
