import numpy as np
import pytest
from PIL import Image

from detfit.images import decoding
from detfit.images.decoding import UnreadableImageError, decode, read_size
from tests.helpers import truncate, write_image

ORANGE, GREY = (200, 100, 50), (128, 128, 128)


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (8, 6), 128), "png", GREY),
        (Image.new("1", (8, 6), 1), "bmp", (255, 255, 255)),
        (Image.new("RGB", (8, 6), ORANGE).quantize(4), "png", ORANGE),
        (Image.new("RGBA", (8, 6), (*ORANGE, 255)), "png", ORANGE),
        (Image.new("RGBA", (8, 6), (*ORANGE, 0)), "png", (255, 255, 255)),
        (Image.new("LA", (8, 6), (128, 255)), "png", GREY),
        (Image.new("RGB", (8, 6), ORANGE).convert("CMYK"), "jpg", ORANGE),
        (Image.new("RGB", (8, 6), ORANGE), "webp", ORANGE),
        (Image.new("RGB", (8, 6), ORANGE), "tiff", ORANGE),
        (Image.new("I;16", (8, 6), 128 * 257), "png", GREY),
        (Image.new("I;16B", (8, 6), 128 * 257), "tiff", GREY),
        (Image.new("F", (8, 6), 0.5), "tiff", GREY),
    ],
)
def test_every_kind_of_image_decodes_to_its_colour(tmp_path, image, suffix, colour):
    image.save(path := tmp_path / f"image.{suffix}")
    np.testing.assert_allclose(np.asarray(decode(path), int), np.full((6, 8, 3), colour), atol=3)


def marked(path, size, orientation):
    """Stored with its top left corner white."""
    image, exif = Image.new("RGB", size), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[274] = orientation
    image.save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ("stored", "orientation", "declared", "apply_exif", "corner"),
    [
        ((64, 32), 6, (64, 32), False, (0, -1)),  # only the turned image fits the declared size
        ((64, 32), 6, (32, 64), True, (0, 0)),  # only the stored one does
        ((64, 32), 6, None, True, (0, -1)),
        ((64, 32), 6, None, False, (0, 0)),
        ((32, 32), 6, (32, 32), True, (0, -1)),
        ((32, 32), 6, (32, 32), False, (0, 0)),
        ((64, 32), 3, (32, 64), True, (-1, -1)),
        ((64, 32), 3, (32, 64), False, (0, 0)),
    ],
)
def test_exif_rotation_agrees_with_the_declared_size(tmp_path, stored, orientation, declared, apply_exif, corner):
    path = marked(tmp_path / "a.jpg", stored, orientation)
    pixels = np.asarray(decode(path, declared, apply_exif))
    assert pixels.shape[:2] == (declared or read_size(path, apply_exif))
    assert pixels[corner].min() > 200


def test_a_turned_tiff_is_turned_once(tmp_path):
    path = marked(tmp_path / "a.tiff", (64, 32), 6)
    assert read_size(path) == np.asarray(decode(path)).shape[:2] == (64, 32)


def test_another_scale_is_accepted_and_another_shape_is_not(tmp_path):
    write_image(path := tmp_path / "a.jpg", (100, 67))
    assert decode(path, (667, 1000)).size == (100, 67)
    with pytest.raises(UnreadableImageError, match="it is 100x67, but declared as 67x100"):
        decode(path, (100, 67))


def test_damaged_missing_and_huge_images_give_their_reason(tmp_path, monkeypatch):
    write_image(tmp_path / "cut.jpg")
    truncate(tmp_path / "cut.jpg")
    (tmp_path / "text.jpg").write_text("not an image")
    write_image(tmp_path / "huge.png", (200, 200))
    monkeypatch.setattr(decoding, "MAX_PIXELS", 10_000)
    for name, reason in {
        "cut.jpg": "truncated",
        "text.jpg": "not an image",
        "gone.jpg": "No such file",
        "huge.png": "more than 10,000 pixels",
    }.items():
        with pytest.raises(UnreadableImageError, match=reason):
            decode(tmp_path / name)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_at_a_fraction_and_stays_in_place(tmp_path, orientation):
    pixels = np.zeros((1501, 2003, 3), np.uint8)
    pixels[1000:1400, 1500:1900] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    whole = decode(tmp_path / "a.jpg")
    reduced = decode(tmp_path / "a.jpg", whole.size[::-1], longest=200)
    assert max(reduced.size) == 501
    final = [side // 10 for side in whole.size]
    assert np.abs(np.asarray(whole.resize(final), int) - np.asarray(reduced.resize(final))).max() < 128
