"""Image files as people have them. Pillow reads each header, and decodes all that is not a plain JPEG."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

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
_END_OF_JPEG = b"\xff\xd9"
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)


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
        opened.load()
        turn = _turn_of(opened)
        image = opened if turn is None else opened.transpose(turn)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers, with no fixed range")
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright. Broken EXIF data is common, and no harm to the pixels."""
    with contextlib.suppress(*_DAMAGE):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def unreadable(name: str, cause: object) -> DistampError:
    return DistampError(f"{name} is no usable image: {cause}; replace or remove it")


@contextlib.contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[Image.Image]:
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
