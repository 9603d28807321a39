import io
import os
from base64 import b64encode

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from fgvc import ImageError
from fgvc.bundle.probes import probe_images
from fgvc.images import PADDING, decode
from fgvc.images.formats import FORMATS
from fgvc.images.framing import Preprocessing
from tests.support import encoded

PHOTO = probe_images(1, 96, 64)[0]
WHOLE = Preprocessing(size=32, resize="squash", crop_fraction=1)


def pixels(source, preprocessing=WHOLE):
    return decode(source, preprocessing.frame).pixels


def distance(first, second):
    return np.abs(first.astype(int) - second).mean()


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    path = tmp_path / "named wrongly.jpg"
    path.write_bytes(encoded(PHOTO))
    for source in path, str(path), path.read_bytes(), memoryview(encoded(PHOTO)), Image.open(path):
        np.testing.assert_array_equal(pixels(source), pixels(PHOTO))


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "HEIF"])
def test_each_format_gives_the_photo(format):
    assert (
        distance(
            pixels(
                encoded(PHOTO, format, quality=95) if format != "TIFF" else encoded(PHOTO, format)
            ),
            pixels(PHOTO),
        )
        < 4
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_exactly_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(PHOTO, format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    picture = decode(content, WHOLE.frame)
    assert (picture.width, picture.height) == ((96, 64) if orientation < 5 else (64, 96))
    assert distance(picture.pixels, pixels(upright)) < 3


def test_the_three_ways_to_make_a_square():
    image = np.zeros((40, 80, 3), np.uint8)
    image[:, 20:60] = 255

    def square(resize):
        return pixels(image, Preprocessing(size=16, resize=resize, crop_fraction=1))

    assert (square("crop") == 255).all()
    assert square("squash")[0, :, 0].tolist() == [0] * 4 + [255] * 8 + [0] * 4
    assert square("pad")[:, 8, 0].tolist() == [PADDING[0]] * 4 + [255] * 8 + [PADDING[0]] * 4


def test_shrinking_does_not_alias():
    stripes = np.tile(np.array([0, 255, 0], np.uint8), (330, 110))
    assert np.ptp(pixels(stripes)) < 40  # Unfiltered, it spans nearly 255.


def test_scaled_jpeg_decoding_matches_the_full_size():
    content = encoded(probe_images(1, 1600, 1200)[0], "JPEG", quality=95)
    preprocessing = Preprocessing(size=100, crop_fraction=1)
    full = np.asarray(Image.open(io.BytesIO(content)))
    assert distance(pixels(content, preprocessing), pixels(full, preprocessing)) < 3


def test_transparency_goes_on_white_and_16_bits_are_scaled():
    assert (pixels(encoded(np.zeros((8, 8, 4), np.uint8))) == 255).all()
    assert (pixels(encoded(np.full((8, 8), 0x8080, np.uint16))) == 128).all()


def test_cmyk_and_grey_jpegs():
    for mode in "CMYK", "L":
        image = Image.fromarray(PHOTO).convert(mode)
        assert (
            distance(pixels(encoded(image, "JPEG", quality=95)), pixels(image.convert("RGB"))) < 3
        )


def test_a_colour_profile_is_applied_unless_it_is_srgb_or_broken():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    for profile, expected in (srgb, PHOTO), (b"junk", PHOTO), (swapped, PHOTO[..., ::-1]):
        assert distance(pixels(encoded(PHOTO, icc_profile=profile)), pixels(expected.copy())) < 0.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_does_not_cost_the_photo(format):
    damaged = encoded(PHOTO, format, exif=b"Exif\0\0II*\0", dpi=(72, 72))
    np.testing.assert_array_equal(pixels(damaged), pixels(encoded(PHOTO, format)))


@pytest.mark.parametrize("profile", ["text", 7])
def test_a_profile_tag_of_the_wrong_type_is_ignored(profile):
    image = Image.fromarray(PHOTO)
    image.info["icc_profile"] = profile
    np.testing.assert_array_equal(pixels(image), pixels(PHOTO))


def test_a_jpeg_with_stray_bytes_between_markers_is_read():
    content = encoded(PHOTO, "JPEG")
    flawed = content.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)
    assert distance(pixels(flawed), pixels(content)) < 1


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (b"", "empty_image"),
        (b"<html>", "not_an_image"),
        (encoded(PHOTO, "PPM"), "not_an_image"),
        (encoded(PHOTO, "JPEG")[:-400], "broken_image"),
        (encoded(PHOTO)[:-400], "broken_image"),
        (PHOTO.astype(np.float32), "not_an_image"),
        (PHOTO.transpose(2, 0, 1), "not_an_image"),
        (None, "not_an_image"),
        ("no such file.jpg", "unreadable_file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_fault(source, code):
    with pytest.raises(ImageError) as caught:
        pixels(source)
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"photos/My bird.JPG", "put @ before"),
        (b"https://example.org/bird.jpg", "a URL"),
        (b64encode(encoded(PHOTO, "JPEG")), "Base64"),
        (b64encode(encoded(PHOTO)), "Base64"),
        (b"Notes on bird.jpg\n", "is text, and not an image"),
        (b"8BPS\0\1", "is not an image in a supported format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_sent_in_place_of_an_image_is_named(content, named):
    with pytest.raises(ImageError, match=named):
        pixels(content)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", [name for name in FORMATS if name != "HEIF"])
def test_the_programs_own_pixel_limit_is_neither_changed_nor_ours(format, monkeypatch):
    assert Image.MAX_IMAGE_PIXELS == 2**30 // 12  # Pillow's default
    content = encoded(PHOTO, format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert decode(content, WHOLE.frame).width == 96
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(content))


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    content = bytearray(encoded(PHOTO, "JPEG"))
    start = content.index(b"\xff\xc0") + 5
    content[start : start + 4] = 2 * side.to_bytes(2)
    with pytest.raises(ImageError, match="250 megapixels"):
        pixels(content)


@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from(["crop", "squash", "pad"]))
def test_any_shape_gives_the_input_size(width, height, resize):
    content = encoded(np.full((height, width, 3), PADDING[0], np.uint8), "JPEG")
    result = pixels(content, Preprocessing(size=24, resize=resize))
    assert result.shape == (24, 24, 3)
    assert (result == PADDING[0]).all()


def test_real_photos_stored_in_all_eight_orientations_agree(real_data):
    first, *others = map(pixels, sorted((real_data / "formats/exif_orientation").glob("*.jpg")))
    assert len(others) == 7
    assert max(distance(first, other) for other in others) < 3


def test_a_named_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(ImageError, match="pipe or a device"):
        pixels(tmp_path / "pipe.jpg")
