import httpx
import pytest
from playwright.sync_api import expect

from tests.webui.using import GUEST_KEY, KEY, chat, go, model_card, open_settings, press, visit


def tab_to(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {target}")


def test_the_files_need_no_key_and_only_the_uis_own_are_served(keyed_server):
    with httpx.Client(base_url=keyed_server.url, trust_env=False) as stranger:
        assert "default-src 'none'" in stranger.get("/").headers["content-security-policy"]
        assert stranger.get("/ui/main.js").headers["content-type"].startswith("text/javascript")
        assert stranger.get("/ui/%2e%2e/pyproject.toml").status_code == 404


def test_a_wrong_key_is_refused_and_a_right_one_lasts_for_the_tab(page, keyed_server):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(keyed_server.url)
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Key", exact=True).fill("clé à tort")
    press(dialog, "Continue")
    expect(dialog).to_contain_text("does not accept this key")
    dialog.get_by_label("Key", exact=True).fill(KEY)
    press(dialog, "Continue")
    expect(dialog).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Model", exact=True)).to_have_value("small")
    assert KEY not in page.evaluate("JSON.stringify(localStorage)")
    assert all(url.startswith(keyed_server.url) and "sesame" not in url for url in asked)


@pytest.mark.slow
def test_a_typo_and_cancel_leave_the_remembered_key(page, keyed_server):
    page.goto(keyed_server.url)
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Key", exact=True).fill(KEY)
    dialog.get_by_label("Remember it").check()
    press(dialog, "Continue")
    expect(dialog).to_have_count(0)
    press(page, "Set the API key")
    expect(dialog.get_by_label("Remember it")).to_be_checked()
    dialog.get_by_label("Key", exact=True).fill("open sesamy")
    press(dialog, "Continue")
    expect(dialog).to_contain_text("does not accept this key")
    press(dialog, "Cancel")
    other_tab = page.context.new_page()
    other_tab.goto(keyed_server.url)
    expect(other_tab.get_by_label("Model", exact=True)).to_have_value("small")


@pytest.mark.slow
def test_unticking_remember_keeps_the_key_for_the_tab_and_forget_drops_it(page, keyed_server):
    page.goto(keyed_server.url)
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Key", exact=True).fill(KEY)
    dialog.get_by_label("Remember it").check()
    press(dialog, "Continue")
    press(page, "Set the API key")
    dialog.get_by_label("Remember it").uncheck()
    press(dialog, "Continue")
    expect(dialog).to_have_count(0)
    assert KEY not in page.evaluate("JSON.stringify(localStorage)")
    page.reload()
    expect(page.get_by_label("Model", exact=True)).to_have_value("small")
    press(page, "Set the API key")
    press(dialog, "Forget the key")
    expect(page.locator("#banner")).to_contain_text("needs its API key")


@pytest.mark.slow
def test_a_key_that_is_no_admins_is_offered_only_what_it_may_do(page, keyed_server):
    refused = []
    page.on("response", lambda r: refused.append(r.url) if r.status == 403 else None)
    keyed_server.http.post("/v1/completions", json={"prompt": "<<of another key>>"})
    visit(page, keyed_server, key=GUEST_KEY)
    expect(page.locator(".model-bar button")).to_be_disabled()
    expect(chat(page, "<<Hello, guest>>")).to_contain_text("Hello, guest")
    go(page, "Charts")
    expect(page.get_by_text("1 request and 3 tokens from your key")).to_be_visible()
    go(page, "Compare")
    press(page, "Compare")
    expect(page.get_by_text("The texts match")).to_be_visible()
    go(page, "Models")
    expect(model_card(page, "small")).to_be_visible()
    assert '"qwen3-coder-30b-a3b"' in keyed_server.http.get("/v1/recipes").text
    expect(model_card(page, "qwen3-coder-30b-a3b")).to_have_count(0)
    assert set(page.get_by_role("main").get_by_role("button").all_inner_texts()) == {"Chat"}
    assert refused == []


@pytest.mark.slow
def test_it_works_by_keyboard(page, keyed_server):
    visit(page, keyed_server)
    settings = page.locator(".model-bar button")
    tab_to(page, settings)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Speculative mode")).to_be_focused()
    page.keyboard.press("End")
    expect(page.get_by_role("dialog")).to_contain_text("Plain decoding")
    page.keyboard.press("Escape")
    expect(settings).to_be_focused()

    tab_to(page, page.get_by_label("Message"))
    page.keyboard.type("[slow] [endless] <<la >>\n")
    expect(page.locator(".answer")).to_contain_text("la la")
    page.keyboard.press("Escape")
    expect(page.locator(".reply")).to_contain_text("Stopped.")

    tab_to(page, page.get_by_role("link", name="Models"))
    page.keyboard.press("Enter")
    button = page.get_by_role("button", name="Settings", exact=True).first
    tab_to(page, button)
    for _ in range(2):
        page.wait_for_event("response")
    expect(button).to_be_focused()


def test_no_view_is_wider_than_a_phone(page, keyed_server):
    def width():
        return page.evaluate("document.documentElement.scrollWidth")

    page.set_viewport_size({"width": 340, "height": 700})
    visit(page, keyed_server)
    assert width() == 340
    chat(page, f"<<{'w' * 60}\n```\n{'long ' * 20}\n```\n{'|cell' * 12}\n{'|-' * 12}>>")
    for view in ("Chat", "Compare", "Requests", "Charts", "Models"):
        go(page, view)
        expect(page.get_by_role("heading", name=view, level=1)).to_be_visible()
        assert width() == 340, view
    assert open_settings(page).evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")


@pytest.mark.slow
def test_the_theme_follows_the_system_until_it_is_chosen(page, keyed_server):
    light, dark = "rgb(245, 246, 244)", "rgb(16, 20, 19)"
    visit(page, keyed_server)
    expect(page.locator("html")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_css("background-color", dark)
    press(page, "Switch between light and dark")
    page.reload()
    expect(page.locator("html")).to_have_css("background-color", light)
