import base64
import io

import pytest
from PIL import Image as Pillow

from foredraft.chat.conversation import Conversation, Image, Message, message_of
from foredraft.chat.images import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_PIXELS, SHOWN_PIXELS
from foredraft.chat.prompter import Prompter
from foredraft.contracts.errors import InvalidRequestError
from tests.chat.samples import CHATML, ByteVocabulary, call

VOCABULARY = ByteVocabulary()


def file_of(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def url_of(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


RED, BLUE = (file_of(Pillow.new("RGB", (8, 4), colour)) for colour in ("red", "blue"))


@pytest.fixture(scope="module")
def seeing():
    return Prompter(VOCABULARY, CHATML, sees_images=True)


def showing(*sources):
    return Conversation((message_of("user", [Image(each, "picture") for each in sources]),))


def test_each_image_keeps_its_place_and_leaves_no_token(seeing):
    parts = ["One:", Image(url_of(RED), "a"), "Two: \ufdd0\ufdd30\ufdd3"]
    result = message_of("tool", [Image(base64.b64encode(BLUE).decode(), "b")], tool_call_id="1")
    messages = (
        message_of("user", parts),
        Message("assistant", tool_calls=(call("f", {}),)),
        result,
    )
    prompt = seeing.prompt(Conversation(messages))
    first, second = prompt.images
    assert (first.data, first.param, second.data) == (RED, "a", BLUE)
    assert VOCABULARY.decode(prompt.tokens[: first.position]).endswith("user\nOne:")
    assert VOCABULARY.decode(prompt.tokens[first.position :]).startswith("\n" + parts[2])
    assert VOCABULARY.decode(prompt.tokens[: second.position]).endswith("<tool_response>\n")


def test_a_picture_reaches_the_model_as_a_viewer_shows_it(seeing):
    turned = Pillow.Exif()
    turned[0x0112] = 6
    files = [
        file_of(Pillow.new("RGB", (8, 4), "red"), "JPEG", exif=turned),
        file_of(Pillow.new("RGBA", (8, 4), (0, 0, 0, 0))),
        file_of(Pillow.new("RGB", (8, 4), "blue"), "WEBP", lossless=True),
    ]
    images = seeing.prompt(showing(*map(url_of, files))).images
    photo, clear, webp = (Pillow.open(io.BytesIO(each.data), formats=["PNG"]) for each in images)
    assert photo.size == (4, 8)
    assert (clear.getpixel((0, 0)), webp.getpixel((0, 0))) == ((255, 255, 255), (0, 0, 255))


@pytest.mark.parametrize(
    ("kind", "mode", "size"),
    [("JPEG", "RGB", (8064, 6048)), ("JPEG", "L", (16320, 12240)), ("PNG", "P", (8064, 6048))],
)
def test_a_phones_photo_is_scaled_and_stays_upright(seeing, kind, mode, size):
    photo, turned = Pillow.new(mode, size, "black"), Pillow.Exif()
    photo.paste(Pillow.new("RGB", (size[0] // 2, size[1]), "white").convert(mode))
    if mode == "P":
        photo.putpalette(Pillow.new("RGB", (1, 1)).convert("P").getpalette())
    turned[0x0112] = 6
    prompt = seeing.prompt(showing(url_of(file_of(photo, kind, exif=turned))))
    shown = Pillow.open(io.BytesIO(prompt.images[0].data)).convert("L")
    assert SHOWN_PIXELS / 4 < shown.width * shown.height <= SHOWN_PIXELS
    assert shown.height / shown.width == pytest.approx(size[0] / size[1], rel=0.01)
    assert (shown.getpixel((9, 9)), shown.getpixel((9, shown.height - 9))) == (255, 0)
    assert "scaled down" in prompt.notes[0]


BAD = {
    "fetches nothing": "https://pictures.test/a.png",
    "must be base64": "file:///a.png",
    "not valid base64": "data:image/png;base64,A",
    "not a whole PNG": url_of(RED[:50]),
    "not a whole PNG, JPEG": url_of(b"<svg/>"),
    f"limit is {MAX_PIXELS}": url_of(file_of(Pillow.new("1", (8000, MAX_PIXELS // 8000 + 1)))),
    f"limit is {MAX_IMAGE_BYTES}": url_of(RED + bytes(MAX_IMAGE_BYTES)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_refused_when_new_and_noted_in_history(seeing, cause):
    conversation = showing(BAD[cause])
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        seeing.prompt(conversation)
    assert caught.value.param == "picture"
    prompt = seeing.prompt(Conversation((*conversation.messages, Message("user", "Go on."))))
    assert not prompt.images
    assert "[image left out: it " in VOCABULARY.decode(prompt.tokens)
    assert cause in prompt.notes[0]


def test_past_the_count_a_new_message_is_refused_and_old_images_give_way(seeing):
    with pytest.raises(InvalidRequestError, match=f"limit of {MAX_IMAGES} images"):
        seeing.prompt(showing(*[url_of(RED)] * (MAX_IMAGES + 1)))
    old, new = showing(url_of(BLUE)), showing(*[url_of(RED)] * MAX_IMAGES)
    prompt = seeing.prompt(Conversation(old.messages + new.messages))
    assert [each.data for each in prompt.images] == [RED] * MAX_IMAGES
