"""What a user does on the page."""

import contextlib
import json

from playwright.sync_api import expect

from tests.support.server import wait_until

KEY = "open sesame"
GUEST_KEY = "guest"
MARKUP = "<img src=x onerror=alert(1)>"
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
REPEAT = "Repeat this sentence: The quick brown fox jumps over the lazy dog near the river."


def visit(page, server, view="chat", key=None):
    if key := key or server.api_key:
        page.add_init_script(f"sessionStorage['foredraft.key'] = {json.dumps(key)}")
    page.goto(f"{server.url}/#{view}")
    expect(page.get_by_label("Model", exact=True)).to_be_visible()


def go(page, view):
    page.get_by_role("link", name=view, exact=True).click()


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def option(page, label):
    if not page.locator(".popup[open]").count():
        page.get_by_text("Options", exact=True).click()
    return page.locator(".popup").get_by_label(label)


def start_reply(page, text, max_tokens=None):
    if max_tokens:
        option(page, "Max tokens").fill(str(max_tokens))
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions"):
        page.keyboard.press("Enter")
    replies = page.locator(".chat .reply")
    return replies.nth(replies.count() - 1)


def new_chat(page):
    press(page, "New chat")
    expect(page.locator(".welcome")).to_be_visible()


def sent_chats(page):
    """A list that grows by the body of each chat request that the page sends."""
    sent = []
    page.on("request", lambda r: sent.append(r.post_data_json) if "/v1/chat/" in r.url else None)
    return sent


def expect_in_sight(locator):
    """Its first and last lines are on the screen, and nothing lies over them."""
    expect(locator).to_be_visible()
    uncovered = """element => {
        const { left, width, top, bottom } = element.getBoundingClientRect();
        const shows = (y) => element.contains(document.elementFromPoint(left + width / 2, y));
        return shows(top + 2) && shows(bottom - 2);
    }"""
    wait_until(lambda: locator.evaluate(uncovered), f"{locator} to be in sight")


def chat(page, text, max_tokens=None):
    reply = start_reply(page, text, max_tokens)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def figure(place, name):
    return float(place.locator(f"[data-figure={name}]").inner_text().rstrip("%×"))


def model_card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def open_settings(page, name="small"):
    go(page, "Models")
    press(model_card(page, name), "Settings")
    return page.get_by_role("dialog")


def save(dialog):
    dialog.get_by_role("button", name="Save").click()
    expect(dialog).to_have_count(0)


def saved_recipe(server, name="small"):
    return json.loads((server.home / "recipes" / f"{name}.json").read_text())


def wait_for_storage(page):
    """A read of the browser's database waits for the writes that were begun before it."""
    page.evaluate('import("/ui/chat/saved.js").then((saved) => saved.listConversations())')


def contents(request):
    return [message["content"] for message in request["messages"]]


def press_by_key(place, name):
    place.get_by_role("button", name=name, exact=True).press("Enter")


def status(server, name):
    models = server.http.get("/v1/stats").json()["models"]
    return next((each for each in models if each["model_name"] == name), None)


@contextlib.contextmanager
def hanging(hub):
    """Within it, the Hub sends half of each file and then nothing."""
    hub.resume.clear()
    hub.fault = "stall"
    try:
        yield
    finally:
        hub.fault = None
        hub.resume.set()


def add_model(page, checkpoint, name=""):
    page.get_by_label("Hugging Face checkpoint").fill(checkpoint)
    page.get_by_label("Name", exact=True).fill(name)
    press(page, "Add")


def hub_variables(hub):
    return {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
