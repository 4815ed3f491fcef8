"""Reading one image file with Pillow, whatever its format, colour mode and orientation."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from xxhash import xxh3_64_intdigest

from runner.errors import InputError
from runner.progress import still_working

from .listing import File

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
GREY_MODES = ("1", "L", "LA", "I", "F")
SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap height and width.
MAX_PIXELS = 64_000_000
WHITE = 65535
BACKGROUNDS = (255, 0, 128)
MIN_USUAL_VALUE = 0.01  # Floats that are all below it would share a few of the 16-bit levels.


class Header(NamedTuple):
    """An image's size and content key, after its EXIF rotation."""

    height: int
    width: int
    grey: bool
    key: int
    """Equal for its copies."""
    span: tuple[float, float, int] | None
    """For values of no fixed depth: the least, the greatest, and the one that usually means white."""


def read_header(file: File) -> Header:
    with _opened(file) as image:
        # PNG's own getexif decodes the whole image, and Pillow turns a TIFF by itself.
        turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in SIDEWAYS
        height, width = image.size if turned else image.size[::-1]
        # A JPEG that is saved again has other pixels anyway, and a palette or a deep colour is not in tobytes.
        by_file, span = image.format == "JPEG" or image.mode == "P" or _low_bytes_mode(image), None
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image, np.float32)
            values = values[np.isfinite(values)]
            span = (float(values.min()), float(values.max()), _usual_white(image)) if values.size else None
        key = xxh3_64_intdigest(file.read_bytes() if by_file else image.tobytes())
        return Header(height, width, image.mode.partition(";")[0] in GREY_MODES, key, span)


def value_range(headers: Iterable[Header]) -> list[float] | None:
    """The values to map to black and white in images such as scans, or None if the usual range suits them."""
    if not (spans := [header.span for header in headers if header.span]):
        return None
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    is_usual = low >= 0 and all(greatest <= white for _, greatest, white in spans) and high > MIN_USUAL_VALUE
    return None if is_usual or low == high else [low, high]


def read_pixels(file: File, encoding: Mapping[str, Any], is_legacy: bool = False) -> NDArray[np.uint16]:
    """The pixels as (channels, height, width) in 16 bits, so that deep images lose nothing."""
    with _opened(file) as image:
        return resized(*_bands(file, image, encoding, is_legacy), encoding["shape"])


def read_image(file: File, encoding: Mapping[str, Any]) -> Image.Image:
    """The image upright, opaque and at its original size. Its mode is L or RGB, or I;16 for deep grey."""
    with _opened(file) as image:
        is_grey = image.mode.startswith(("I", "F"))
        bands, gain = _bands(file, image, encoding, is_legacy=False)
    if bands[0].mode != "L":
        deep = resized(bands, gain, (len(bands), bands[0].height, bands[0].width))
        if is_grey or len(bands) == 1:
            return Image.fromarray(deep[0])
        bands = list(map(Image.fromarray, (deep / (WHITE // 255)).round().astype(np.uint8)))
    return Image.merge("L" if len(bands) == 1 else "RGB", bands)


def resized(bands: Sequence[Image.Image], gain: int, shape: Sequence[int]) -> NDArray[np.uint16]:
    planes = [np.asarray(band.resize((shape[2], shape[1]), Image.Resampling.BILINEAR), np.float32) for band in bands]
    return (np.stack(planes) * gain).round().clip(0, WHITE).astype(np.uint16)


def _bands(
    file: File, image: Image.Image, encoding: Mapping[str, Any], is_legacy: bool
) -> tuple[list[Image.Image], int]:
    """The image's channels, and the factor that scales them to 16 bits."""
    channels, low_bytes = encoding["shape"][0], None if is_legacy else _low_bytes_mode(image)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's convert would clip these at 255.
        return [_measured(file, image, encoding.get("range"))] * channels, WHITE // _usual_white(image)
    if low_bytes:
        return _deep_colours(file, image, low_bytes, channels), 1
    if image.has_transparency_data:
        ground = Image.new("L", image.size, 255 if is_legacy else _background(image))
        image = Image.alpha_composite(ground.convert("RGBA"), image.convert("RGBA"))
    return list(image.convert("L" if channels == 1 else "RGB").split()), WHITE // 255


def _usual_white(image: Image.Image) -> int:
    return 1 if image.mode == "F" else WHITE


def _measured(file: File, image: Image.Image, limits: Sequence[float] | None) -> Image.Image:
    """Scale an integer or float image to the usual range. NaN becomes black."""
    values, white = np.asarray(image, np.float32), _usual_white(image)
    if limits:
        values = (values - limits[0]) * np.float32(white / (limits[1] - limits[0]))
    values = np.nan_to_num(values, posinf=white, neginf=0)
    if not limits and not (values.min() >= 0 and values.max() <= white):
        raise InputError(
            f"{file} has values outside 0 to {white}, unlike the training images. Save it with their range of values."
        )
    return Image.fromarray(values.clip(0, white))


def _background(image: Image.Image) -> int:
    """The grey to put behind transparent parts: the first that contrasts with the visible pixels."""
    grey, alpha = np.asarray(image.convert("RGBA").convert("LA")).reshape(-1, 2).T
    visible = np.bincount(grey, alpha, 256)
    hidden = {level: visible[max(0, level - 32) : level + 33].sum() for level in BACKGROUNDS}
    return min(BACKGROUNDS, key=lambda level: max(hidden[level], visible.sum() / 10))


def _low_bytes_mode(image: Any) -> str | None:
    """The raw mode that reads the low bytes of 16-bit colour, which Pillow drops. Call this before decoding."""
    raw = image.tile[0].args if image.tile else None
    if found := re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(raw[0] if isinstance(raw, tuple) and raw else raw)):
        return found[1] + ("L" if found[2] == "B" else "B")
    return None


def _deep_colours(file: File, high: Image.Image, low_bytes: str, channels: int) -> list[Image.Image]:
    low: Any
    with _opened(file) as low:
        low.tile = [
            tile._replace(args=(low_bytes, *tile.args[1:]) if isinstance(tile.args, tuple) else low_bytes)
            for tile in low.tile
        ]
        ImageOps.exif_transpose(low, in_place=True)
        values = np.asarray(high, np.float32) * 256 + np.asarray(low, np.float32)
    colours: np.ndarray = values[..., :3]
    if high.mode == "RGBA":
        alpha = values[..., 3:] / WHITE
        colours = colours * alpha + (1 - alpha) * (_background(high) * (WHITE // 255))
    planes = [colours[..., band] for band in range(3)]
    if channels == 1:  # By Pillow's weights.
        planes = [0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]]
    return list(map(Image.fromarray, planes))


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    still_working()
    too_large = f"{file} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down, or move it away."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.
            with file.open("rb") as content, Image.open(content, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise InputError(too_large)
                yield image
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{file} cannot be read as an image of a known format.\nReplace it, or move it away."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{file} cannot be read as an image: {error}.\nReplace it, or move it away.") from error
