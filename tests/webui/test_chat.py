import psutil
import pytest
from playwright.sync_api import expect

from tests.support.server import wait_until
from tests.webui.using import (
    GUEST_KEY,
    MARKUP,
    chat,
    contents,
    expect_in_sight,
    figure,
    go,
    new_chat,
    option,
    press,
    sent_chats,
    start_reply,
    visit,
)


def test_reasoning_folds_away_and_the_answer_is_markdown(page, keyed_server):
    visit(page, keyed_server)
    reply = chat(page, "<<<think>Hmm, 🦊.</think>\n\n# Foxes 🦊\n\n- **one**\n- `two`>>")
    expect(reply.locator(".answer h3")).to_have_text("Foxes 🦊")
    expect(reply.locator(".answer li strong .token")).to_have_text("one")
    expect(reply.locator(".reasoning .markdown")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.locator(".reasoning .markdown")).to_have_text("Hmm, 🦊.", use_inner_text=True)


@pytest.mark.slow
def test_reasoning_is_open_while_it_is_written_and_is_sent_back(page, keyed_server):
    sent = sent_chats(page)
    visit(page, keyed_server)
    reply = start_reply(page, "[slow] [endless] <<<think>Let me see. >>")
    expect(reply.locator(".reasoning .markdown")).to_contain_text(
        "Let me see.", use_inner_text=True
    )
    expect(reply.locator(".reasoning")).to_have_attribute("open", "")
    new_chat(page)
    chat(page, "<<<think>Hmm.</think>Yes>>")
    chat(page, "<<More>>")
    assert sent[-1]["messages"][1] == {
        "role": "assistant",
        "content": "Yes",
        "reasoning_content": "Hmm.",
    }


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


@pytest.mark.slow
def test_stop_keeps_the_text_and_frees_the_model(page, keyed_server):
    stopped = keyed_server.metric("foredraft_request_success_total", finished_reason="abort")
    visit(page, keyed_server)
    reply = start_reply(page, "[slow] [endless] <<on and >>")
    expect(reply.locator(".answer")).to_contain_text("on and on and")
    press(page, "Stop")
    expect(reply).to_contain_text("Stopped.")
    expect(reply.locator(".answer")).to_contain_text("on and on and")
    new_chat(page)
    expect(chat(page, "<<Again>>").locator(".answer")).to_have_text("Again")
    aborted = keyed_server.metric("foredraft_request_success_total", finished_reason="abort")
    assert aborted == stopped + 1


@pytest.mark.slow
def test_a_refused_prompt_is_explained_and_given_back(page, keyed_server):
    visit(page, keyed_server)
    long = "word " * 2000
    expect(chat(page, long).get_by_role("alert")).to_contain_text("This message alone is longer")
    expect(page.get_by_label("Message")).to_have_value(long)
    expect(chat(page, "<<Fine>>").locator(".answer")).to_have_text("Fine")


@pytest.mark.slow
def test_a_sentence_says_whether_speculation_pays(page, keyed_server):
    page.goto(keyed_server.url)
    for speedup, sentence in [
        (2.0, "Speculation is paying: about 50% less time."),
        (1.0, "Speculation is not paying here, and costs next to nothing."),
        (0.8, "Speculation is not paying: this took about 25% longer"),
    ]:
        said = page.evaluate(
            """async (speculation) => {
                const { verdict } = await import("/ui/reply/figures.js");
                return verdict(speculation, true).textContent;
            }""",
            {"drafts": 9, "acceptance_rate": 0.2, "estimated_speedup": speedup},
        )
        assert said.startswith(sentence)


@pytest.mark.slow
def test_a_reply_and_its_code_are_copied_as_written_and_can_be_seen_raw(page, keyed_server):
    def clipboard():
        return page.evaluate("navigator.clipboard.readText()")

    answer = "**Use** x = a**2 + b**2\n\n```py\nif a:\n    b()\n```"
    visit(page, keyed_server)
    reply = chat(page, f"<<<think>Hm.</think>{answer}>>")
    expect(reply.locator(".answer p")).to_have_text("Use x = a**2 + b**2")
    press(reply, "Copy the code")
    expect(reply.locator("[data-outcome=Copied]")).to_be_visible()
    assert clipboard() == "if a:\n    b()"
    press(reply, "Copy the reply")
    wait_until(lambda: clipboard() == answer)
    press(reply, "Raw")
    expect(reply.locator(".answer")).to_be_hidden()
    assert reply.locator(".raw").inner_text() == f"<think>Hm.</think>{answer}"


@pytest.mark.slow
def test_copying_works_where_plain_http_hides_the_clipboard_api(page, keyed_server):
    page.add_init_script("window.board = navigator.clipboard; delete Navigator.prototype.clipboard")
    visit(page, keyed_server)
    press(chat(page, "<<Over the LAN>>"), "Copy the reply")
    assert page.evaluate("board.readText()") == "Over the LAN"


@pytest.mark.slow
def test_a_double_click_sends_once_and_escape_stops_from_anywhere(page, keyed_server):
    sent = sent_chats(page)
    visit(page, keyed_server)
    page.get_by_label("Message").fill("[slow] [endless] <<on and >>")
    page.get_by_role("button", name="Send").dblclick()
    reply = page.locator(".chat .reply")
    expect(reply.locator(".answer")).to_contain_text("on and on and on and")
    page.locator(".model-bar button").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(reply).to_have_attribute("aria-busy", "true")
    page.locator(".brand").click()
    page.keyboard.press("Escape")
    expect(reply).to_contain_text("Stopped.")
    assert len(sent) == 1

    expect(reply.locator(".verdict")).to_be_visible()
    stopped = keyed_server.http.get("/v1/stats").json()["recent"][-1]
    assert stopped["outcome"] == "cancelled"
    speed = stopped["timings"]["predicted_per_second"]
    assert figure(reply, "speed") == pytest.approx(speed, abs=0.51)


@pytest.mark.slow
def test_on_a_hung_server_stop_works_and_the_light_says_so(page, keyed_server):
    visit(page, keyed_server)
    reply = start_reply(page, "[slow] [endless] <<on and >>")
    light = page.locator(".model-bar .light")
    expect(reply.locator(".answer")).to_contain_text("on and")
    expect(light).to_have_attribute("data-state", "ready")
    process = psutil.Process(keyed_server.process.pid)
    process.suspend()
    try:
        press(page, "Stop")
        expect(reply).to_have_attribute("aria-busy", "false")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        expect(light).to_have_attribute("data-state", "unknown")
        expect(page.locator("#banner")).to_have_text("The server does not answer.")
    finally:
        process.resume()
    expect(light).to_have_attribute("data-state", "ready")


@pytest.mark.parametrize("size", [(1280, 720), (375, 667)])
@pytest.mark.slow
def test_a_full_context_is_explained_in_sight_and_offers_a_way_on(page, keyed_server, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    sent = sent_chats(page)
    visit(page, keyed_server)
    for number in range(4):
        chat(page, f"{'word ' * 200}<<Answer {number}>>")
    last = "many\n" * 100 + "<<ok>>"
    reply = chat(page, last)
    expect(reply.get_by_role("alert")).to_contain_text("the conversation is longer")
    expect_in_sight(reply.locator(".remark"))
    press(reply, "Raise the context size")
    expect(page.get_by_label("Context size")).to_be_focused()
    press(page, "Close")

    press(reply, "Leave out the oldest turns")
    expect(page.locator(".answer").last).to_have_text("ok")
    assert [m["content"] for m in sent[-1]["messages"][1::2]] == ["Answer 2", "Answer 3"]
    expect(page.get_by_label("Message")).to_have_value("")
    expect(page.locator(".cut")).to_contain_text("no longer sees the 2 turns above")
    expect(page.locator(".chat .reply")).to_have_count(5)

    page.get_by_label("Message").fill(f"{'word ' * 500}<<still going>>")
    page.keyboard.press("Enter")
    expect(page.locator(".answer").last).to_have_text("still going")


@pytest.mark.slow
def test_a_message_that_does_not_fit_moves_to_a_new_chat(page, keyed_server):
    visit(page, keyed_server)
    chat(page, f"{'word ' * 600}<<First>>")
    press(chat(page, f"{'word ' * 600}<<Second>>"), "Move it to a new chat")
    expect(page.locator(".welcome")).to_be_visible()
    press(page, "Send")
    expect(page.locator(".answer")).to_have_text("Second")


@pytest.mark.slow
def test_each_view_keeps_its_scroll_position(page, keyed_server):
    visit(page, keyed_server)
    chat(page, "<<" + "line\n\n" * 60 + ">>")
    page.evaluate("scrollTo(0, 300)")
    go(page, "Models")
    expect(page.get_by_role("heading", name="Models")).to_be_in_viewport()
    go(page, "Chat")
    expect(page.locator(".answer")).to_be_visible()
    assert page.evaluate("scrollY") == 300


@pytest.mark.slow
def test_on_a_phone_the_answers_end_and_the_tabs_stay_in_sight(page, keyed_server):
    page.set_viewport_size({"width": 375, "height": 667})
    visit(page, keyed_server)
    reply = chat(page, "<<" + "line\n\n" * 30 + "The end.>>")
    expect_in_sight(reply.locator(".answer p").last)
    expect_in_sight(reply.locator(".answer p").nth(-4))
    expect_in_sight(reply.locator(".tiles"))
    expect_in_sight(page.get_by_role("navigation"))
    reply.get_by_text("Passes and time").click()
    expect(reply.locator(".passes")).to_be_visible()


@pytest.mark.slow
def test_in_a_low_window_the_figures_do_not_push_a_short_answer_away(page, keyed_server):
    page.set_viewport_size({"width": 1100, "height": 480})
    visit(page, keyed_server)
    expect_in_sight(chat(page, "<<Short.>>").locator(".answer"))


@pytest.mark.slow
def test_a_turn_without_an_answer_is_sent_again_or_marked(page, keyed_server):
    sent = sent_chats(page)
    visit(page, keyed_server)
    chat(page, "<<One>>")
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    press(page, "Regenerate")
    expect(page.locator(".turn")).to_contain_text("left out of later requests")

    page.route("**/chat/completions", lambda route: None, times=1)
    start_reply(page, "<<Stopped at once>>")
    page.get_by_label("Message").fill("<<Three>>")
    page.keyboard.press("Escape")
    expect(page.locator(".turn").last).to_contain_text("left out of later requests")
    press(page, "Send")
    expect(page.locator(".answer").last).to_have_text("Three")
    assert contents(sent[-1]) == ["<<Three>>"]
    expect(page.get_by_text("left out of later requests")).to_have_count(2)


@pytest.mark.slow
def test_the_part_that_is_too_long_is_named(page, keyed_server):
    visit(page, keyed_server)
    chat(page, "<<Some history>>")
    for system, message, blamed in [
        (2000, 1, "The system prompt alone is longer"),
        (600, 600, "Together, the system prompt and this message are longer"),
        (5, 2000, "This message alone is longer"),
    ]:
        option(page, "System prompt").fill("word " * system)
        reply = chat(page, "word " * message)
        expect(reply.get_by_role("alert")).to_contain_text(blamed)
        expect(reply.get_by_text("Leave out the oldest turns")).to_have_count(0)


@pytest.mark.slow
def test_a_shortened_message_gets_its_history_back(page, keyed_server):
    sent = sent_chats(page)
    visit(page, keyed_server)
    for number in range(2):
        chat(page, f"{'word ' * 150}<<Answer {number}>>")
    press(chat(page, f"{'word ' * 950}<<Long>>"), "Leave out the oldest turns")
    expect(page.locator(".answer").last).to_have_text("Long")
    expect(page.locator(".cut")).to_contain_text("the 2 turns above")
    press(page.locator(".turn").last, "Edit")
    page.get_by_label("Edited text").fill("<<Short>>")
    page.keyboard.press("Enter")
    expect(page.locator(".answer").last).to_have_text("Short")
    assert contents(sent[-1])[1::2] == ["Answer 0", "Answer 1"]

    press(chat(page, f"{'word ' * 750}<<Tight>>"), "Leave out the oldest turns")
    expect(page.locator(".answer").last).to_have_text("Tight")
    kept = contents(sent[-1])
    expect(chat(page, "word " * 2000).get_by_role("alert")).to_contain_text("alone is longer")
    chat(page, "<<Shortened>>")
    assert contents(sent[-1])[: len(kept)] == kept


def test_code_and_formulas_are_typeset_and_keep_their_tokens(page, keyed_server):
    code = 'def f():\n\treturn "🦊" + 1  # one'
    visit(page, keyed_server, key=GUEST_KEY)
    said = f"\\[ \\frac{{x^2}}{{\\alpha}} \\]\n\n```python\n{code}\n```\n\nNot $\\left( x^$."
    answer = chat(page, f"<<{said}>>").locator(".answer")
    expect(answer.locator("math[display=block] mfrac")).to_have_text("x2α")
    expect(answer.locator(".strip .token").first).to_have_attribute("data-source", "model")
    for kind, text in [
        ("keyword", "def"),
        ("string", '"🦊"'),
        ("number", "1"),
        ("comment", "# one"),
    ]:
        expect(answer.locator(f"[data-syntax={kind}]:has(.token)").first).to_have_text(text)
    assert answer.locator("pre code").text_content() == code
    expect(answer.locator(".formula[title^=Shown]")).to_have_text("$\\left( x^$")


@pytest.mark.slow
def test_a_formula_adds_no_link_or_style(page, keyed_server):
    visit(page, keyed_server)
    answer = chat(page, r"<<\(\href{javascript:x}{a} \style{color:red}{b} \text{<i>}\)>>")
    expect(answer.locator("math")).to_contain_text("<i>")
    expect(answer.locator("math :is([href], [style], i)")).to_have_count(0)
