"""What the browser keeps: conversations, their versions, and what is not sent yet."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.server import wait_until
from tests.webui.using import (
    chat,
    contents,
    new_chat,
    option,
    press,
    press_by_key,
    sent_chats,
    start_reply,
    visit,
)

_STORED = """async () => {
    const saved = await import("/ui/chat/saved.js");
    const listed = await saved.listConversations();
    const all = await Promise.all(listed.map(({ id }) => saved.loadConversation(id)));
    return all.flatMap(({ turns }) => turns.map(({ reply }) => reply.content));
}"""


def wait_until_stored(page, text):
    wait_until(lambda: any(text in each for each in page.evaluate(_STORED)), f"{text} to be stored")


@pytest.mark.slow
def test_a_reload_keeps_the_conversation_the_unsent_text_and_the_options(page, keyed_server):
    sent = sent_chats(page)
    visit(page, keyed_server)
    option(page, "System prompt").fill("Be brief.")
    option(page, "Temperature").fill("0.3")
    shown = chat(page, "<<<think>Hm.</think>**First**>>").inner_text()
    page.get_by_label("Message").fill("<<Second>>")
    wait_until_stored(page, "First")
    page.reload()
    expect(page.locator(".chat .reply .answer strong")).to_have_text("First")
    assert page.locator(".chat .reply").inner_text() == shown
    expect(page.get_by_label("Message")).to_have_value("<<Second>>")
    press(page, "Send")
    expect(page.locator(".answer").last).to_have_text("Second")
    assert contents(sent[-1])[::2] == ["Be brief.", "**First**"]
    assert sent[-1]["temperature"] == 0.3


@pytest.mark.slow
def test_a_reload_during_a_reply_keeps_what_had_come(page, keyed_server):
    visit(page, keyed_server)
    start_reply(page, "[slow] [endless] <<on and >>")
    wait_until_stored(page, "on and on")
    page.reload()
    expect(page.locator(".answer")).to_contain_text("on and on")
    expect(page.locator(".remark")).to_contain_text("before this reply ended")


@pytest.mark.slow
def test_conversations_are_listed_found_reopened_and_deleted(page, keyed_server):
    visit(page, keyed_server)
    option(page, "System prompt").fill("About foxes.")
    chat(page, "Foxes <<One>>")
    page.get_by_label("Message").fill("half a thought")
    new_chat(page)
    expect(page.get_by_label("Message")).to_have_value("")
    option(page, "System prompt").fill("")
    chat(page, "Owls <<Two>>")

    press(page, "Chats")
    saved = page.get_by_role("dialog", name="Conversations")
    expect(saved.locator("li b")).to_have_text(["Owls <<Two>>", "Foxes <<One>>"])
    saved.get_by_label("Search").fill("fox")
    saved.locator("li b", has_text="Foxes").click()
    expect(page.locator(".answer")).to_have_text("One")
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    expect(option(page, "System prompt")).to_have_value("About foxes.")

    press(page, "Chats")
    press(saved, "Delete Foxes <<One>>")
    press(page.get_by_role("dialog", name="Delete this conversation?"), "Delete")
    expect(saved.locator("li b")).to_have_text(["Owls <<Two>>"])
    expect(page.locator(".answer")).to_have_count(0)
    assert page.evaluate(_STORED) == ["Two"]


@pytest.mark.slow
def test_an_edit_and_a_regenerated_reply_keep_the_earlier_versions(page, keyed_server):
    sent = sent_chats(page)
    visit(page, keyed_server)
    for text in ("<<One>>", "<<Two>>", "<<Three>>"):
        chat(page, text)
    answers, second = page.locator(".answer"), page.locator(".turn").nth(1)
    press(second, "Edit")
    second.get_by_label("Edited text").fill("<<Deux>>")
    page.keyboard.press("Enter")
    expect(answers).to_have_text(["One", "Deux"])
    assert contents(sent[-1]) == ["<<One>>", "One", "<<Deux>>"]
    press(second, "Regenerate")
    expect(second).to_contain_text("3 of 3")
    expect(answers).to_have_text(["One", "Deux"])
    assert sent[-1] == sent[-2]

    press(second, "Previous version")
    press(second, "Previous version")
    expect(answers).to_have_text(["One", "Two", "Three"])
    chat(page, "<<Four>>")
    assert contents(sent[-1])[1::2] == ["One", "Two", "Three"]
    wait_until_stored(page, "Four")
    page.reload()
    expect(second).to_contain_text("1 of 3")


@pytest.mark.slow
def test_two_tabs_on_one_conversation_lose_neither_ones_turn(page, keyed_server):
    visit(page, keyed_server)
    chat(page, "<<Shared>>")
    wait_until_stored(page, "Shared")
    other = page.context.new_page()
    visit(other, keyed_server)
    press(other, "Chats")
    other.locator(".saved b").click()
    expect(other.locator(".answer")).to_have_text("Shared")
    chat(other, "<<Theirs>>")
    wait_until_stored(other, "Theirs")
    chat(page, "<<Mine>>")
    wait_until_stored(page, "Mine")
    assert {"Mine", "Theirs"} <= set(page.evaluate(_STORED))


@pytest.mark.slow
def test_storage_that_fails_is_told_and_the_chat_goes_on(page, keyed_server):
    full = "new DOMException('Full.', 'QuotaExceededError')"
    page.add_init_script(f"IDBObjectStore.prototype.put = () => {{ throw {full} }}")
    visit(page, keyed_server)
    expect(chat(page, "<<Fine>>").locator(".answer")).to_have_text("Fine")
    expect(page.locator(".dock")).to_contain_text("a reload may lose this chat: Full.")


@pytest.mark.slow
def test_an_old_chat_and_a_new_one_each_keep_their_own_options(page, keyed_server):
    visit(page, keyed_server)
    option(page, "System prompt").fill("Old.")
    chat(page, "<<One>>")
    new_chat(page)
    option(page, "System prompt").fill("Typed for a new chat.")
    press(page, "Chats")
    page.locator(".saved b").click()
    expect(page.locator(".answer")).to_have_text("One")
    expect(option(page, "System prompt")).to_have_value("Old.")
    option(page, "System prompt").fill("Old, and changed.")
    page.reload()
    expect(option(page, "System prompt")).to_have_value("Old, and changed.")
    new_chat(page)
    expect(option(page, "System prompt")).to_have_value("Typed for a new chat.")


@pytest.mark.slow
def test_an_open_edit_outlasts_a_reload_and_the_title_follows_it(page, keyed_server):
    visit(page, keyed_server)
    chat(page, "First <<One>>")
    press(page, "Edit")
    page.get_by_label("Edited text").fill("Better <<Two>>")
    wait_until_stored(page, "One")
    page.reload()
    expect(page.get_by_label("Edited text")).to_have_value("Better <<Two>>")
    press(page, "Send the edit")
    wait_until_stored(page, "Two")
    press(page, "Chats")
    expect(page.locator(".saved b")).to_have_text("Better <<Two>>")
    press(page, "Close")
    press(page, "Previous version")
    expect(page.locator(".asked")).to_have_text("First <<One>>")


@pytest.mark.slow
def test_the_focus_stays_at_hand(page, keyed_server):
    visit(page, keyed_server)
    box, turn = page.get_by_label("Message"), page.locator(".turn")
    chat(page, "<<One>>")
    press_by_key(turn, "Regenerate")
    expect(turn).to_contain_text("2 of 2")
    expect(box).to_be_focused()
    expect(turn.locator(".reply")).to_have_attribute("aria-busy", "false")
    press_by_key(turn, "Edit")
    page.keyboard.press("Enter")
    expect(turn).to_contain_text("3 of 3")
    expect(box).to_be_focused()
    expect(turn.locator(".reply")).to_have_attribute("aria-busy", "false")
    press_by_key(turn, "Previous version")
    for _ in range(2):
        page.keyboard.press("Enter")
    expect(turn).to_contain_text("1 of 3")
    expect(page.get_by_label("Previous version")).to_be_focused()

    press_by_key(page, "Chats")
    press_by_key(page, "Delete <<One>>")
    press_by_key(page, "Delete")
    expect(page.get_by_label("Search", exact=True)).to_be_focused()


@pytest.mark.slow
def test_a_dimmed_arrow_does_nothing_while_a_reply_runs(page, keyed_server):
    visit(page, keyed_server)
    chat(page, "<<One>>")
    press(page, "Edit")
    page.get_by_label("Edited text").fill("[slow] [endless] <<la >>")
    page.keyboard.press("Enter")
    answer = page.locator(".answer")
    expect(answer).to_contain_text("la la")
    press_by_key(page, "Previous version")
    so_far = answer.inner_text()
    expect(answer).to_contain_text(f"{so_far} la")


_STORE_AS_RELEASED = """(stores) => new Promise((resolve) => {
    const request = indexedDB.open("foredraft", 1);
    request.onupgradeneeded = () => {
        for (const [name, records] of Object.entries(stores)) {
            const store = request.result.createObjectStore(name);
            for (const [key, record] of Object.entries(records)) store.put(record, key);
        }
    };
    request.onsuccess = () => resolve(request.result.close());
})"""


def test_what_version_1_stored_opens_whole(page, keyed_server):
    """The file is all that the released page left in a browser, after one chat."""
    released = json.loads((Path(__file__).parent / "saved_chats_v1.json").read_text())
    page.goto(f"{keyed_server.url}/ui/icon.svg")
    page.evaluate(_STORE_AS_RELEASED, released["indexedDB"])
    page.evaluate("(kept) => Object.assign(localStorage, kept) && 0", released["localStorage"])
    sent = sent_chats(page)
    visit(page, keyed_server)
    page.get_by_label("Model", exact=True).select_option("seeing")
    expect(option(page, "System prompt")).to_have_value("Be brief.")
    press(page, "Chats")
    page.locator(".saved b").click()
    expect(page.locator(".answer")).to_have_text(["Red", "Deux"])
    expect(page.locator(".asked").get_by_role("img", name="red.png")).to_be_visible()
    expect(page.locator(".attachments").get_by_role("img", name="blue.png")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("<<Unsent>>")
    expect(page.locator(".reasoning").first).to_contain_text("Hm.")
    expect(page.locator(".passes").first).to_contain_text("passes")
    expect(page.locator(".turn .notice[data-tone=warn]")).to_have_count(0)
    press(page.locator(".turn").last, "Previous version")
    press(page, "Send")
    expect(page.locator(".answer")).to_have_text(["Red", "Two", "Unsent"])
    assert contents(sent[-1])[::2] == ["Be brief.", "**Red**", "Two"]
    assert sent[-1]["temperature"] == 0.3
