import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from ismt.data.images import MAX_BYTES, UnreadableImage, image_size, list_images, read_image
from tests.data.files import picture, rotation, text

ORANGE = (200, 100, 50)


@pytest.mark.parametrize(
    ("name", "mode", "stored", "expected"),
    [
        *((f"é 写真.{suffix}", "RGB", ORANGE, ORANGE) for suffix in ("JPG", "png", "webp", "Tiff", "bmp")),
        ("grey.jpg", "L", 90, (90, 90, 90)),
        ("bits.png", "1", 1, (255, 255, 255)),
        ("palette.png", "P", ORANGE, ORANGE),
        ("opaque.png", "RGBA", (*ORANGE, 255), ORANGE),
        ("clear.png", "RGBA", (*ORANGE, 0), (255, 255, 255)),
        ("grey-alpha.png", "LA", (90, 255), (90, 90, 90)),
        ("cmyk.jpg", "CMYK", (55, 155, 205, 0), ORANGE),
        ("16.png", "I;16", 90 * 257, (90, 90, 90)),
        ("16.tif", "I;16B", 90 * 257, (90, 90, 90)),
        ("12.tif", "I;16", 2048, (128, 128, 128)),
        ("float.tif", "F", 0.5, (128, 128, 128)),
    ],
)
def test_every_kind_reads_as_rgb(tmp_path, name, mode, stored, expected):
    Image.new(mode, (30, 20), stored).save(tmp_path / name)
    pixels, size = read_image(tmp_path / name)
    assert (pixels.shape, pixels.dtype, size, pixels.flags.writeable) == ((20, 30, 3), np.uint8, (20, 30), True)
    assert np.abs(pixels.astype(int) - expected).max() <= 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_rotated_photos_are_upright(tmp_path, suffix, orientation):
    path = picture(tmp_path / f"a.{suffix}", (60, 40), exif=rotation(orientation))
    pixels, size = read_image(path)
    assert size == image_size(path) == pixels.shape[:2] == ((60, 40) if orientation >= 5 else (40, 60))
    with Image.open(path) as image:
        assert np.array_equal(pixels, ImageOps.exif_transpose(image))


def test_damaged_exif_and_a_wrong_suffix_do_no_harm(tmp_path):
    path = picture(tmp_path / "a.png", format="JPEG", exif=b"Exif\0\0rubbish")
    assert read_image(path)[1] == (20, 40)


def test_a_large_jpeg_is_reduced_but_not_below_the_short_side(tmp_path):
    pixels, size = read_image(picture(tmp_path / "a.jpg", (800, 400), exif=rotation(6)), short_side=90)
    assert (pixels.shape[:2], size) == ((200, 100), (800, 400))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_truncated_files_are_named(tmp_path, suffix, share):
    path = picture(tmp_path / f"cut.{suffix}", (80, 80))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(UnreadableImage, match=f"cut.{suffix}"):
        read_image(path)


@pytest.mark.parametrize(("side", "allowed"), [(14200, True), (16000, False), (60000, False)])
def test_the_pixel_limit_needs_only_the_header(tmp_path, side, allowed):
    content = bytearray(picture(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    if allowed:
        assert image_size(tmp_path / "a.png") == (side, side)
    else:
        with pytest.raises(UnreadableImage, match="250 megapixels"):
            read_image(tmp_path / "a.png")


def test_the_file_size_limit(tmp_path):
    with picture(tmp_path / "a.jpg").open("ab") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(UnreadableImage, match="1024 MiB"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.integers(0, 10**6), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_gives_pixels_or_a_message(tmp_path_factory, kind, position, damage):
    buffer = io.BytesIO()
    Image.radial_gradient("L").resize((24, 24)).save(buffer, kind)
    buffer.seek(position % buffer.tell())
    buffer.write(damage)
    path = tmp_path_factory.getbasetemp() / "damaged.jpg"
    path.write_bytes(buffer.getvalue())
    try:
        pixels, size = read_image(path)
    except UnreadableImage as error:
        assert str(path) in str(error)
    else:
        assert pixels.shape == (*size, 3)


def test_listing_is_nested_sorted_and_survives_a_loop(tmp_path):
    for name in ("b.jpg", "a/c.PNG", "a/notes.txt", "._b.jpg", ".thumbnails/d.jpg", "__MACOSX/e.jpg"):
        text(tmp_path / name, "")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == (
        [tmp_path / "a/c.PNG", tmp_path / "b.jpg"],
        [tmp_path / "._b.jpg", tmp_path / "a/notes.txt"],
    )
