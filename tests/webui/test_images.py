import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.server import write_recipe
from tests.support.tiny_projector import write_tiny_projector
from tests.webui.using import chat, press, sent_chats, visit, wait_for_storage

pytestmark = pytest.mark.slow

_PASTE = """(box, [name, mimeType, data]) => {
    const clipboardData = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    clipboardData.items.add(new File([bytes], name, { type: mimeType }));
    box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""


def picture(name, size, colour, **saving):
    kind, data = name.rpartition(".")[2], io.BytesIO()
    Image.new("RGB", size, colour).save(data, kind, **saving)
    return {"name": name, "mimeType": f"image/{kind}", "buffer": data.getvalue()}


def attach(page, *files):
    with page.expect_file_chooser() as chooser:
        press(page, "Attach an image")
    chooser.value.set_files(files)


def paste(page, file):
    data = base64.b64encode(file["buffer"]).decode()
    page.get_by_label("Message").evaluate(_PASTE, [file["name"], file["mimeType"], data])


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def test_images_are_picked_or_pasted_outlast_a_reload_and_reach_the_model(page, keyed_server):
    turned = Image.Exif()
    turned[0x0112] = 6
    sent = sent_chats(page)
    visit(page, keyed_server)
    page.get_by_label("Model", exact=True).select_option("seeing")
    broken = {"name": "notes.png", "mimeType": "image/png", "buffer": b"text"}
    photo = picture("photo.jpeg", (4096, 100), "blue", exif=turned)
    attach(page, picture("red.png", (8, 6), "red"), broken, photo, picture("x.png", (2, 2), "red"))
    waiting = page.locator(".attachments")
    expect(waiting).to_contain_text("notes.png is not an image")
    expect(waiting).to_contain_text("photo.jpeg is scaled to 2048 pixels")
    press(waiting, "Remove x.png")
    paste(page, picture("green.webp", (4, 4), "green"))
    expect(waiting.get_by_role("img")).to_have_count(3)
    wait_for_storage(page)
    page.reload()
    expect(waiting.get_by_role("img")).to_have_count(3)

    expect(chat(page, "<<Three>>").locator(".answer")).to_have_text("Three")
    images = images_in(sent[-1]["messages"][0])
    assert [image.size for image in images] == [(8, 6), (50, 2048), (4, 4)]
    assert images[0].convert("RGB").getpixel((0, 0)) == (255, 0, 0)
    expect(waiting.get_by_role("img")).to_have_count(0)
    expect(page.locator(".asked").get_by_role("img", name="red.png")).to_be_visible()
    chat(page, "<<Still>>")
    assert sent[-1]["messages"][0] == sent[-2]["messages"][0]


def test_the_engine_reads_an_image_once(page, tiny_server):
    models = tiny_server.home / "models"
    files = {"main": str(models / "dense.gguf"), "mmproj": str(write_tiny_projector(models))}
    write_recipe(tiny_server.home / "recipes", "seeing", files["main"], checkpoints=files)

    def timings():
        return tiny_server.http.get("/v1/stats").json()["recent"][-1]["timings"]

    visit(page, tiny_server)
    page.get_by_label("Model", exact=True).select_option("seeing")
    attach(page, picture("red.png", (32, 32), "red"))
    expect(page.locator(".attachments").get_by_role("img")).to_have_count(1)
    expect(chat(page, "ba be", 3).locator(".answer")).not_to_be_empty()
    with_image = timings()["prompt_n"]
    reply = chat(page, "bi bo")
    assert timings()["cache_n"] >= with_image > 16
    expect(reply.locator(".prompt")).to_contain_text(f"Cached {timings()['cache_n']}")


def test_a_model_without_a_projector_says_so_and_keeps_the_image(page, keyed_server):
    visit(page, keyed_server)
    waiting = page.locator(".attachments")
    press(page, "Attach an image")
    expect(waiting).to_contain_text("small cannot read images")
    page.get_by_label("Model", exact=True).select_option("seeing")
    paste(page, picture("red.png", (8, 6), "red"))
    expect(waiting.get_by_role("img")).to_have_count(1)
    page.get_by_label("Model", exact=True).select_option("small")
    press(page, "Send")
    expect(waiting).to_contain_text("small cannot read images")
    expect(waiting.get_by_role("img")).to_have_count(1)
    expect(page.locator(".turn")).to_have_count(0)


def test_an_image_that_the_model_cannot_see_is_told_and_an_edit_removes_it(page, keyed_server):
    sent = sent_chats(page)
    visit(page, keyed_server)
    model, first = page.get_by_label("Model", exact=True), page.locator(".turn").first
    model.select_option("seeing")
    attach(page, picture("red.png", (8, 6), "red"), picture("blue.png", (8, 6), "blue"))
    expect(page.locator(".attachments").get_by_role("img")).to_have_count(2)
    chat(page, "<<Red>>")
    model.select_option("small")
    expect(page.locator(".dock")).to_contain_text("small will not see this chat's 2 images")
    chat(page, "<<Made up>>")
    expect(page.locator(".turn").last).to_contain_text("did not see the 2 images above")
    press(first, "Regenerate")
    expect(first.get_by_role("alert")).to_have_text(
        "This model reads only text, and this message has an image. "
        "A model reads images if its Settings give it a projector."
    )

    press(first, "Edit")
    press(first, "Remove red.png")
    wait_for_storage(page)
    page.reload()
    expect(first.locator(".editor img")).to_have_count(1)
    press(first, "Send the edit")
    expect(first.locator(".editor")).to_contain_text("small cannot read images")
    press(first, "Remove blue.png")
    press(first, "Send the edit")
    expect(page.locator(".answer")).to_have_text("Red")
    assert sent[-1]["messages"] == [{"role": "user", "content": "<<Red>>"}]
