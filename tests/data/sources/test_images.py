"""Image folders, and decoding."""

import concurrent.futures
import io
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from distamp import DistampError
from distamp.data import image_files
from distamp.data.decoding import _random_windows
from distamp.data.sampler import Sampler
from distamp.data.sources import image_folder
from distamp.data.sources.image_folder import load_image_folder
from pictures import encoded, evaluated, feed_of, picture, write_files, write_folder

CLEAN = picture()
JPEG = encoded(CLEAN)


def centre_square(image, size, share=1.0):
    side = round(min(image.size) * share)
    left, top = ((length - side) // 2 for length in image.size)
    return np.asarray(image.convert("RGB").crop((left, top, left + side, top + side)).resize((size, size)), float)


def rotated_by_exif(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn it clockwise to show it"
    return encoded(CLEAN.rotate(90, expand=True), kind, exif=exif)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_pillows(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = io.BytesIO(encoded(CLEAN, exif=exif))
    assert image_files.decode(file, "").tobytes() == ImageOps.exif_transpose(Image.open(file)).tobytes()
    assert image_files.plain_jpeg_shape(file, "") == ((48, 64) if orientation == 1 else None)


def test_files_as_people_have_them(tmp_path):
    grey, large = CLEAN.convert("L"), picture(height=500, width=403)
    half_clear = CLEAN.convert("RGBA")
    half_clear.putalpha(128)
    files = {
        "plain.jpg": (JPEG, CLEAN),
        "a PNG.JPEG": (encoded(CLEAN, "PNG"), CLEAN),
        "grey.jpg": (encoded(grey), grey),
        "cmyk.jpg": (encoded(CLEAN.convert("CMYK")), CLEAN),
        "progressive.JPG": (encoded(CLEAN, progressive=True), CLEAN),
        "padded.jpg": (JPEG + b"\0" * 9, CLEAN),
        "opaque.PNG": (encoded(CLEAN.convert("RGBA"), "PNG"), CLEAN),
        "clear.png": (encoded(half_clear, "PNG"), Image.blend(CLEAN, Image.new("RGB", CLEAN.size, "white"), 0.5)),
        "16 bits.png": (encoded(Image.fromarray(np.asarray(grey, np.uint16) * 257), "PNG"), grey),
        "palette.gif": (encoded(CLEAN, "GIF"), CLEAN),
        "rotated.jpg": (rotated_by_exif("JPEG"), CLEAN),
        "rotated.webp": (rotated_by_exif("WEBP"), CLEAN),
        "rotated.tif": (rotated_by_exif("TIFF"), CLEAN),
        "broken EXIF.jpg": (encoded(CLEAN, exif=b"Exif\0\0nonsense", dpi=(72, 72)), CLEAN),
        "ends in zeros.bmp": (encoded(Image.new("RGB", (8, 8)), "BMP"), Image.new("RGB", (8, 8))),
        "nested/größe 猫.bmp": (encoded(CLEAN, "BMP"), CLEAN),
        "latin-1 \udce9.jpg": (JPEG, CLEAN),
        "large.jpg": (encoded(large), large),
        "large.png": (encoded(large, "PNG"), large),
        "one pixel.jpg": (encoded(CLEAN.resize((1, 1))), CLEAN.resize((1, 1))),
    }
    write_folder(tmp_path, ("ant", "café", "owl"), val=0)
    write_files(tmp_path / "Val" / unicodedata.normalize("NFD", "café"), {n: c for n, (c, _) in files.items()})
    clutter = [".DS_Store", "ant/._0.jpg", "ant/Thumbs.db", ".ipynb_checkpoints/0.jpg", "__MACOSX/0.jpg", "README"]
    write_files(tmp_path / "train", dict.fromkeys(clutter, b"junk"))

    data = load_image_folder(str(tmp_path), size=24)
    assert (len(data.train), len(data.test), data.class_names) == (15, len(files), ["ant", "café", "owl"])
    images, labels = evaluated(data)
    assert set(labels) == {1} and images.dtype == np.uint8
    for image, name in zip(images, sorted(files), strict=True):
        assert np.abs(image - centre_square(files[name][1], 24)).mean() < 2.5, name
    assert np.abs(evaluated(data, center_crop=0.5)[0][-1] - centre_square(CLEAN, 24, 0.5)).mean() < 2.5


GREY = np.asarray(CLEAN.convert("L"))


def deep(pixels, kind):
    return encoded(Image.fromarray(pixels), kind)


def colour_png_of_16_bits(pixels):
    """Pillow cannot write one."""
    height, width = pixels.shape
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in pixels)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff_of_12_bits(pixels):
    height, width = pixels.shape
    packed = np.packbits(np.unpackbits(pixels.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]).tobytes()
    tags = {256: width, 257: height, 258: 12, 259: 1, 262: 1, 273: 8, 278: height, 279: len(packed)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(packed)) + packed + struct.pack("<H", len(tags)) + entries + bytes(4)


TWELVE_BITS, SIXTEEN_BITS = GREY.astype(np.uint16) * 16, GREY.astype(np.uint16) * 257
WITH_A_RANGE = {
    "12-bit TIFF": tiff_of_12_bits(TWELVE_BITS),
    "12-bit PGM": b"P5 64 48 4095\n" + TWELVE_BITS.astype(">u2").tobytes(),
    "16-bit TIFF": deep(SIXTEEN_BITS, "TIFF"),
    "big-endian TIFF": deep(SIXTEEN_BITS.astype(">u2"), "TIFF"),
    "16 bits in 32": deep(SIXTEEN_BITS.astype(np.int32), "TIFF"),
    "16-bit colour": colour_png_of_16_bits(SIXTEEN_BITS),
}
WITH_NO_RANGE = {
    "12 bits in a PNG": (deep(TWELVE_BITS, "PNG"), "would be black"),
    "12 bits in a TIFF": (deep(TWELVE_BITS, "TIFF"), "would be black"),
    "12 bits in colour": (colour_png_of_16_bits(TWELVE_BITS), "would be black"),
    "12 bits in a PPM": (b"P6 64 48 65535\n" + TWELVE_BITS.repeat(3).astype(">u2").tobytes(), "would be black"),
    "8 bits in colour": (colour_png_of_16_bits(GREY), "would be black"),
    "8 bits in 32": (deep(GREY.astype(np.int32), "TIFF"), "would be black"),
    "all 32 bits": (deep(GREY.astype(np.int32) << 23, "TIFF"), "need scaling"),
    "signed": (deep(GREY.astype(np.int32) - 1000, "TIFF"), "need scaling"),
    "floats": (deep(GREY / np.float32(255), "TIFF"), "floating-point"),
}


@pytest.mark.parametrize("kind", WITH_A_RANGE)
def test_deep_images_keep_their_brightness(kind):
    decoded = np.asarray(image_files.decode(io.BytesIO(WITH_A_RANGE[kind]), kind), int)
    assert np.abs(decoded - GREY[..., np.newaxis]).max() <= 1


@pytest.mark.parametrize("kind", WITH_NO_RANGE)
def test_deep_images_with_no_known_range_are_refused(tmp_path, kind):
    content, cause = WITH_NO_RANGE[kind]
    write_files(write_folder(tmp_path, train=1, val=1), {"train/cat/deep.png": content})
    with pytest.raises(DistampError, match=rf"cat/deep\.png is no usable image: .*{cause}"):
        load_image_folder(str(tmp_path))


def claiming_size(side):
    start = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:start] + struct.pack(">HH", side, side) + JPEG[start + 4 :]


BAD_FILES = {
    "truncated": (JPEG[: len(JPEG) - 99], "truncated"),
    "truncated PNG": (encoded(CLEAN, "PNG")[:300], "[Tt]runcated"),
    "empty": (b"", "it is empty"),
    "a web page": (b"<html>404</html>", "none of JPEG"),
    "large": (claiming_size(9000), "9000 x 9000 pixels"),
    "absurd": (claiming_size(60_000), "3600000000 pixels"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_at_the_start_or_when_it_is_read(tmp_path, kind):
    content, cause = BAD_FILES[kind]
    message = rf"val/owl/6\.jpg is no usable image: .*{cause}.*; replace or remove it"
    data = load_image_folder(str(write_folder(tmp_path / "later")), size=8)
    for root in (tmp_path / "later", write_folder(tmp_path / "first")):
        (root / "val/owl/6.jpg").write_bytes(content)
    with pytest.raises(DistampError, match=message):
        load_image_folder(str(tmp_path / "first"))
    with pytest.raises(DistampError, match=message):
        evaluated(data)


def test_damage_that_only_the_decoder_meets_is_named(tmp_path):
    start = JPEG.index(b"\xff\xc4") + 5
    write_files(write_folder(tmp_path), {"val/dog/5.jpg": JPEG[:start] + b"\xfe" * 16 + JPEG[start + 16 :]})
    with pytest.raises(DistampError, match=r"val/dog/5\.jpg is no usable image"):
        evaluated(load_image_folder(str(tmp_path), size=8))


@pytest.mark.parametrize(
    ("stray", "message"),
    [("val/bee/0.jpg", "has the class bee, which"), ("val/0.jpg", "is in no class"), ("train/cat/a.heic", "none of")],
)
def test_a_file_that_would_be_lost_is_refused(tmp_path, stray, message):
    write_files(write_folder(tmp_path), {stray: b"x" if stray.endswith("heic") else JPEG})
    with pytest.raises(DistampError, match=message):
        load_image_folder(str(tmp_path))


def test_without_a_test_folder_each_class_is_split_by_the_seed(tmp_path):
    write_folder(tmp_path, train=20, val=0)

    def names(path, **options):
        data = load_image_folder(str(path), test_share=0.25, **options)
        assert data.test.read(np.arange(15))[1].tolist() == [0] * 5 + [1] * 5 + [2] * 5
        return [{source.name_of(index) for index in range(len(source))} for source in (data.train, data.test)]

    train, test = names(tmp_path)
    assert train | test == set(map(str, tmp_path.rglob("*.jpg"))) and not train & test
    assert names(tmp_path / "train") == [train, test] != names(tmp_path, split_seed=1)


def test_the_index_is_made_once_outside_the_data_and_follows_the_files(tmp_path, monkeypatch):
    root, scans, scan = write_folder(tmp_path / "data"), [], image_folder._scan
    monkeypatch.setattr(
        image_folder, "_scan", lambda classes: scans.append(Path(classes[0][1]).parent.name) or scan(classes)
    )
    before = set(root.rglob("*"))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        (fingerprint,) = {data.fingerprint() for data in pool.map(load_image_folder, [str(root)] * 8)}
    assert scans == ["train", "val"] and set(root.rglob("*")) == before
    assert load_image_folder(str(shutil.copytree(root, tmp_path / "copy"))).fingerprint() == fingerprint
    write_files(root, {"train/dog/new/9.jpg": JPEG})
    assert len(load_image_folder(str(root)).train) == 16
    (root / "train/dog/new/9.jpg").unlink()
    assert load_image_folder(str(root)).fingerprint() == fingerprint


def test_random_windows_have_the_papers_distribution():
    shapes = np.array([(400, 400)] * 4000 + [(10, 900), (1, 1), (900, 2)] * 50)
    sides, corners = _random_windows(shapes, Sampler(1, 0).seeds(np.arange(len(shapes))), 0.08)
    assert (sides >= 1).all() and (corners >= 0).all() and (corners + sides <= shapes).all()
    areas, aspects = sides[:4000].prod(axis=1) / 400**2, np.log(sides[:4000, 0] / sides[:4000, 1])
    # The reference: draw, and keep what fits.
    area, aspect = np.random.RandomState(0).uniform([0.08, -np.log(4 / 3)], [1, np.log(4 / 3)], (40_000, 2)).T
    fits, points = area * np.exp(np.abs(aspect)) <= 1, [0, 0.25, 0.5, 0.75, 1]
    np.testing.assert_allclose(np.quantile(areas, points), np.quantile(area[fits], points), atol=0.025)
    np.testing.assert_allclose(np.quantile(aspects, points), np.quantile(aspect[fits], points), atol=0.025)
    assert np.mean(corners[:4000] / (401 - sides[:4000])) == pytest.approx(0.5, abs=0.02)


def test_resized_crops_depend_on_the_position_alone_and_not_on_the_format(tmp_path):
    jpeg = encoded(picture(height=150, width=200))
    streams = []
    for name, content in (("jpg", jpeg), ("png", encoded(Image.open(io.BytesIO(jpeg)), "PNG"))):
        files = {f"{split}/{label}/0.{name}": content for split in ("train", "val") for label in "ab"}
        data = load_image_folder(str(write_files(tmp_path / name, files)), size=16)
        streams.append(np.concatenate([x for x, *_ in feed_of(data, 6, resized_crop=True).training(seed=1, batches=2)]))
    assert np.abs(streams[0].astype(int) - streams[1]).mean() < 1.5
    assert len({image.tobytes() for image in streams[0]}) == 12
    ((resumed, *_),) = feed_of(data, 2, rank=1, ranks=3, resized_crop=True).training(seed=1, batches=1, start=6)
    np.testing.assert_array_equal(resumed, streams[1][8:10])
