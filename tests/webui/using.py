"""What a user does on the page."""

import json

from playwright.sync_api import expect

KEY = "open sesame"
MARKUP = "<img src=x onerror=alert(1)>"
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
REPEAT = "Repeat this sentence: The quick brown fox jumps over the lazy dog near the river."


def visit(page, server, view="chat"):
    page.goto(f"{server.url}/#{view}")
    if server.api_key:
        page.get_by_label("Key", exact=True).fill(server.api_key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.get_by_label("Model", exact=True)).to_be_visible()


def go(page, view):
    page.get_by_role("link", name=view, exact=True).click()


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def start_reply(page, text, most_tokens=None):
    if most_tokens:
        page.get_by_text("Options", exact=True).click()
        page.locator(".chat").get_by_label("Max tokens").fill(str(most_tokens))
    replies = page.locator(".chat .reply")
    reply = replies.nth(replies.count())
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return reply


def chat(page, text, most_tokens=None):
    reply = start_reply(page, text, most_tokens)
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
