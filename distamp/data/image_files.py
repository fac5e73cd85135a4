"""Image files as people have them. Pillow reads each header, and decodes all that is not a plain JPEG."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from distamp.data.source import Array
from distamp.errors import DistampError

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")  # told by content, whatever the name says
# Also those that cannot be read, which should be an error and not a gap in the data.
ENDINGS = frozenset("jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm avif heic heif jxl".split())  # noqa: SIM905
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Cameras and scanners store 8 to 12 bits in a deeper file, and the file does not say how many.
_DARKEST = 2**12
_TOO_DARK = "it uses at most 12 of its 16 or 32 bits, so it would be black unless it is scaled to 8 bits or to all 16"
_END_OF_JPEG = b"\xff\xd9"
_DAMAGE = Exception  # Pillow's parsers raise nearly any type for a damaged file


def has_image_ending(name: str) -> bool:
    return name.rpartition(".")[2].lower() in ENDINGS


def plain_jpeg_shape(file: BinaryIO, name: str) -> tuple[int, int] | None:
    """Its height and width, if it is a whole, upright JPEG and not CMYK: one that TensorFlow decodes rightly."""
    with _opened(file, name) as image:
        if image.format != "JPEG" or image.mode == "CMYK" or _turn_of(image) is not None:
            return None
        file.seek(-len(_END_OF_JPEG), io.SEEK_END)
        return (image.height, image.width) if file.read() == _END_OF_JPEG else None


def decode(file: BinaryIO, name: str) -> Image.Image:
    """Upright, in 8-bit RGB, and with white behind what is transparent."""
    with _opened(file, name) as opened:
        if opened.format == "PNG":  # Decoding skips the checksums of the pixels, and after `verify` it must start anew.
            opened.verify()
            opened = Image.open(file, formats=["PNG"])
        bits = _bits_of(opened)
        opened.load()
        turn = _turn_of(opened)
        image = opened if turn is None else opened.transpose(turn)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers, with no fixed range")
        if image.mode.startswith("I"):  # deep grey, which `convert` would clip at 255
            image = _grey_in_8_bits(np.asarray(image), bits)
        elif bits == 16 and np.asarray(image)[..., :3].max() < _DARKEST >> 8:  # Pillow has kept each high byte
            raise ValueError(_TOO_DARK)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _bits_of(image: ImageFile.ImageFile) -> int:
    """Of each channel in the file, which the image's mode does not tell. Pillow forgets it once the image is loaded."""
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)))
    is_deep = image.format in ("PNG", "PPM") and any(re.search(";16|65535", str(tile.args)) for tile in image.tile)
    return 16 if is_deep else 8


def _grey_in_8_bits(pixels: Array, bits: int) -> Image.Image:
    if bits == 12:
        pixels = pixels << 4
    elif pixels.min() < 0 or pixels.max() > 65535:
        raise ValueError(f"its pixels run from {pixels.min()} to {pixels.max()}, and need scaling to 8 or 16 bits")
    elif 0 < pixels.max() < _DARKEST:
        raise ValueError(_TOO_DARK)
    return Image.fromarray((pixels >> 8).astype(np.uint8))


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright. Broken EXIF data is common, and no harm to the pixels."""
    with contextlib.suppress(_DAMAGE):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def unreadable(name: str, cause: object) -> DistampError:
    return DistampError(f"{name} is no usable image: {cause}; replace or remove it")


@contextlib.contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[ImageFile.ImageFile]:
    try:
        is_empty = not file.seek(0, io.SEEK_END)
        file.seek(0)
        image = Image.open(file, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
        yield image
    except UnidentifiedImageError:
        raise unreadable(name, "it is empty" if is_empty else f"it is none of {', '.join(FORMATS)}") from None
    except _DAMAGE as error:
        raise unreadable(name, error) from None
