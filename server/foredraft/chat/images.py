"""Checks a conversation's images, and marks where each stands in its message.

Only the newest user message can be refused for one. A client sends its history again with every
turn, so refusing an image there, or in or beside a tool's result, would end the conversation.
"""

import base64
import hashlib
import io
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from PIL import ExifTags, ImageOps
from PIL import Image as Pillow
from PIL.JpegImagePlugin import JpegImageFile

from foredraft.chat.conversation import Image, Message, placeholder
from foredraft.contracts.errors import InvalidRequestError

MAX_IMAGES = 64
MAX_IMAGE_BYTES = 24 << 20
# A larger picture is scaled down. Projectors see no more than this, and scale again themselves.
SHOWN_PIXELS = 4096 * 4096
# What can be scaled within the prompt process's memory. A JPEG shrinks while it is decoded.
MAX_PIXELS = 52_000_000
MAX_JPEG_PIXELS = 210_000_000
# Pillow's own limit is lower than a phone's largest photo.
Pillow.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_OTHER_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,20}:")
# Digests of files that needed no change, since every turn brings the earlier ones again.
_sound: set[bytes] = set()
_MAX_REMEMBERED = 10_000


class _UnreadableError(Exception):
    """The message completes "The image ..."."""


def readable_images(
    messages: Sequence[Message], notes: list[str], *, sees: bool
) -> tuple[list[Message], dict[str, bytes]]:
    """The messages with a note in place of what the model cannot read, and files by `source`."""
    newest = _unanswered(messages)
    files: dict[str, bytes] = {}
    count = 0
    changed = list(messages)
    for index in reversed(range(len(messages))):
        for image in reversed(messages[index].images):
            try:
                files[image.source] = _file(image, count, sees, notes)
                count += 1
            except _UnreadableError as error:
                if index == newest:
                    raise _refusal(image, str(error), sees) from None
                reason = f"it {error}" if sees else "this model reads only text"
                changed[index] = _noted(changed[index], image, placeholder(image.kind, reason))
                notes.append(f"{image.param}: left out: {reason}")
    return changed, files


def _unanswered(messages: Sequence[Message]) -> int | None:
    """The last user message, if no reply follows and no tool's result stands beside it.

    Clients put a tool's image in a user message, since chat completions allow none in a result.
    """
    newest = None
    for index in reversed(range(len(messages))):
        role = messages[index].role
        if role == "tool":
            return None
        # A last reply may be only a beginning.
        if role == "assistant" and index < len(messages) - 1:
            break
        if role == "user" and newest is None:
            newest = index
    return newest


def _refusal(image: Image, reason: str, sees: bool) -> InvalidRequestError:
    if sees:
        return InvalidRequestError(f"{image.param} {reason}.", image.param)
    return InvalidRequestError(
        f"This model reads only text, and {image.param} is of type '{image.kind}'. A model reads "
        "images if its recipe has checkpoints.mmproj.",
        image.param,
    )


def _noted(message: Message, image: Image, note: str) -> Message:
    before, after = message.content[: image.offset], message.content[image.offset :]
    note = (
        "\n" * bool(before and not before[-1].isspace())
        + note
        + "\n" * bool(after and not after.startswith("\n"))
    )
    at = message.images.index(image)
    later = [replace(each, offset=each.offset + len(note)) for each in message.images[at + 1 :]]
    return replace(message, content=before + note + after, images=(*message.images[:at], *later))


def _file(image: Image, count: int, sees: bool, notes: list[str]) -> bytes:
    if not sees or "image" not in image.kind:
        raise _UnreadableError("is neither text nor an image")
    if count >= MAX_IMAGES:
        raise _UnreadableError(f"is past the limit of {MAX_IMAGES} images")
    header = _DATA_URL.match(image.source)
    if not header and (not image.source or _OTHER_URL.match(image.source)):
        raise _UnreadableError("must be base64 or a base64 data URL: the server fetches nothing")
    text = "".join(image.source[header.end() if header else 0 :].split())
    try:
        data = base64.b64decode(text.rstrip("=") + "==", altchars=b"-_")
    except ValueError:
        raise _UnreadableError("is not valid base64") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise _UnreadableError(f"has {len(data)} bytes; the limit is {MAX_IMAGE_BYTES}")
    digest = hashlib.sha256(data).digest()
    if digest in _sound:
        return data
    try:
        converted = _converted(data, image.param, notes)
    except Pillow.DecompressionBombError:
        raise _UnreadableError(f"is past the limit of {MAX_JPEG_PIXELS} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise _UnreadableError("is not a whole PNG, JPEG, WebP, GIF or BMP file") from None
    if converted is None:
        if len(_sound) >= _MAX_REMEMBERED:
            _sound.clear()
        _sound.add(digest)
    return converted or data


def _converted(data: bytes, param: str, notes: list[str]) -> bytes | None:
    """The picture as a viewer shows it. None where llama.cpp would read it so anyway."""
    with Pillow.open(io.BytesIO(data), formats=_FORMATS) as picture:
        is_jpeg = isinstance(picture, JpegImageFile)
        pixels, limit = picture.width * picture.height, MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS
        if pixels > limit:
            raise _UnreadableError(f"has {pixels} pixels; the limit is {limit}")
        if is_large := pixels > SHOWN_PIXELS:
            shown = _scaled(picture)
            notes.append(f"{param}: scaled down to {shown.width} by {shown.height} pixels")
        elif _is_plain(picture):
            return None
        else:
            shown = picture
        shown = ImageOps.exif_transpose(shown).convert("RGBA")
    # llama.cpp drops the alpha channel, which would turn black text on nothing into all black.
    flat = Pillow.new("RGB", shown.size, "white")
    flat.paste(shown, mask=shown)
    file = io.BytesIO()
    if is_jpeg and is_large:
        # Every later turn does this again, and a photo takes seconds to write as a PNG.
        flat.save(file, "JPEG", quality=95)
    else:
        flat.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _is_plain(picture: Pillow.Image) -> bool:
    picture.load()
    upright = picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
    opaque = not picture.has_transparency_data or (
        picture.convert("RGBA").getchannel("A").getextrema()[0] == 255
    )
    return picture.format in ("PNG", "JPEG") and upright and opaque


def _scaled(picture: Pillow.Image) -> Pillow.Image:
    """By a whole factor, which is quick. It is a power of two for a JPEG, whose decoder does it."""

    def factor() -> int:
        return math.ceil(math.sqrt(picture.width * picture.height / SHOWN_PIXELS))

    halved = 1 << (factor() - 1).bit_length()
    picture.draft(None, (max(picture.width // halved, 1), max(picture.height // halved, 1)))
    if picture.mode == "I;16":
        # Converting would clip its values to eight bits.
        picture = picture.point(lambda value: value / 256)
    # A palette's indexes cannot be averaged.
    if picture.mode not in ("RGB", "RGBA") or "transparency" in picture.info:
        picture = picture.convert("RGBA")
    return picture.reduce(factor())
