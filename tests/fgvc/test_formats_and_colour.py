"""Each way of saving a photo gives the pixels of its clean copy.

`heic/` holds `PHOTO` and two plain colours, as pillow-heif's encoder wrote them.
"""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from fgvc import ImageError
from fgvc.framing import Frame, Preprocessing
from fgvc.images import decode
from fgvc.probes import probe_images
from tests.support import encoded

PHOTO = probe_images(1, 96, 64)[0]
HEIC = Path(__file__).with_name("heic")
# EXIF orientation -> what makes the stored pixels upright
TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))
P3_RED = np.full((16, 16, 3), (234, 51, 35), np.uint8)  # sRGB's purest red, in Display P3


def pixels(source):
    return decode(source, Frame.whole).pixels


def distance(first, second):
    return np.abs(first.astype(int) - np.asarray(second)).mean()


@pytest.mark.parametrize("orientation", TURNS)
def test_a_heic_is_turned_exactly_once(orientation):
    upright = Image.fromarray(PHOTO).transpose(TURNS[orientation])
    assert distance(pixels(HEIC / f"orientation-{orientation}.heic"), upright) < 6


def test_heic_colours_and_transparency():
    assert distance(pixels(HEIC / "plain.heic"), PHOTO) < 3
    assert (pixels(HEIC / "transparent.heic") == 255).all()
    assert distance(pixels(HEIC / "p3-red.heic"), [255, 0, 0]) < 3


def with_code_points(image, primaries, transfer):
    info = PngImagePlugin.PngInfo()
    info.add(b"cICP", bytes([primaries, transfer, 0, 1]))
    return encoded(image, pnginfo=info)


def test_colour_spaces_that_a_number_names():
    assert distance(pixels(with_code_points(P3_RED, 12, 13)), [255, 0, 0]) < 2
    avif = encoded(P3_RED, "AVIF", quality=100).replace(b"colrnclx\0\1", b"colrnclx\0\x0c")
    assert distance(pixels(avif), [255, 0, 0]) < 4
    # ITU-R BT.2408 puts an 18 % grey card, sRGB's 118, at 38 % of both HDR signals.
    for transfer in 16, 18:
        card = np.full((8, 8, 3), round(0.38 * 255), np.uint8)
        assert distance(pixels(with_code_points(card, 9, transfer)), 110) < 12


def test_a_cameras_adobe_rgb_which_has_no_profile():
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    green = np.full((16, 16, 3), (144, 255, 60), np.uint8)  # sRGB's purest, in Adobe RGB
    assert distance(pixels(encoded(green, "JPEG", quality=100, exif=exif)), [0, 255, 0]) < 6


def test_a_grey_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    linear = b"curv" + bytes(8)
    header = struct.pack(">I", 156) + srgb[4:16] + b"GRAY" + srgb[20:128]
    profile = header + struct.pack(">I4sII", 1, b"kTRC", 144, 12) + linear
    assert distance(pixels(encoded(np.full((8, 8), 128, np.uint8), icc_profile=profile)), 188) < 2


def png(depth, colour_type, row, key):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)
    chunks = header, b"tRNS" + key, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize(
    "content",
    [
        png(2, 0, b"\x40", b"\0\1"),
        png(4, 0, b"\x50", b"\0\5"),
        png(16, 0, b"\x12\x34\0\0", b"\x12\x34"),
        png(16, 2, b"\x12\x34" * 3 + bytes(6), b"\x12\x34" * 3),
    ],
    ids=["grey 2", "grey 4", "grey 16", "rgb 16"],
)
def test_a_transparent_colour_goes_on_white_at_every_depth(content):
    assert pixels(content)[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_every_grey_level_can_be_the_transparent_one(depth):
    for level in range(2**depth - 1):
        content = png(depth, 0, bytes([level << (8 - depth)]), bytes([0, level]))
        assert pixels(content)[0, 0, 0] == 255


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "MPO"])
def test_the_first_frame_is_used(format):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    content = encoded(first, format, save_all=True, append_images=[second])
    assert distance(pixels(content), first) < 4


@pytest.mark.parametrize("mode", ["RGB", "P", "LA"])
def test_a_large_image_gives_what_one_resize_would(mode):
    image = Image.fromarray(PHOTO).resize((2503, 1801)).convert(mode)
    whole = Preprocessing(size=64, resize="squash", crop_fraction=1).frame
    expected = image.convert("RGB").resize((64, 64), Image.Resampling.BOX)
    assert distance(decode(image, whole).pixels, expected) < 1.5
    np.testing.assert_array_equal(pixels(image), image.convert("RGB"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encoded(PHOTO, "JPEG")[:-600] + b"\xff\xd9", "cut short"),
        (encoded(Image.fromarray(PHOTO).convert("CMYK"), "JPEG")[:-600] + b"\xff\xd9", "cut short"),
        (encoded(PHOTO, "JPEG")[:30], "cannot be decoded"),
        (encoded(PHOTO, "TIFF", tiffinfo={254: 1}), "RAW"),
        (encoded(np.full((4, 4), 2**20, np.int32), "TIFF"), "range is unknown"),
        (encoded(np.ones((4, 4), np.float32), "TIFF"), "range is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_a_guess_is_refused(content, message):
    with pytest.raises(ImageError, match=message):
        pixels(content)


FILES = [
    *(encoded(PHOTO, format) for format in ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")),
    encoded(PHOTO, "JPEG", progressive=True),
    encoded(PHOTO, "TIFF", compression="tiff_lzw"),
    (HEIC / "plain.heic").read_bytes(),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "content", FILES, ids=lambda content: Image.open(io.BytesIO(content)).format
)
@given(share=st.floats(0, 1), at=st.integers(0, 500), byte=st.integers(0, 255))
def test_a_cut_file_is_never_guessed_at_and_a_damaged_one_never_crashes(content, share, at, byte):
    try:
        cut = pixels(content[: int(share * len(content))])
    except ImageError:
        pass
    else:
        np.testing.assert_array_equal(cut, pixels(content))
    try:
        damaged = decode(
            content[:at] + bytes([byte]) + content[at + 1 :], Preprocessing(size=16).frame
        )
    except ImageError:
        return
    assert damaged.pixels.shape == (16, 16, 3)


def test_the_public_samples(real_data):
    folder = real_data / "formats"
    found = {p.name: pixels(p) for p in folder.rglob("*.*") if not p.name.startswith("LICENSE")}
    assert len(found) >= 72
    alike = [
        (f"hopper.{kind}", "hopper.png") for kind in ("avif", "bmp", "gif", "jpg", "tif", "webp")
    ]
    alike += [(f"RGB_{bits}__128x128.heif", "RGB_16__128x128.png") for bits in (10, 12)]
    alike += [(name, name.replace("basi", "basn")) for name in found if name.startswith("basi")]
    alike += [("hopper_orientation_6.webp", "hopper.png"), ("rot1mir0.avif", "rot0mir0.avif")]
    assert [pair for pair in alike if distance(found[pair[0]], found[pair[1]]) > 12] == []
    assert found["arrow.heic"].shape == (4032, 3024, 3)
    assert all((image[0, 0] == 255).all() for name, image in found.items() if name.startswith("tb"))
