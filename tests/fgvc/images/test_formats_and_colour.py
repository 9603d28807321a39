"""Each way of saving a photo gives the pixels of its clean copy.

`heic/` holds `PHOTO` and two plain colours, as pillow-heif's encoder wrote them.
"""

import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from fgvc import ImageError
from fgvc.bundle.probes import probe_images
from fgvc.images import decode
from fgvc.images.framing import Frame, Preprocessing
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


SCANS = {
    "baseline": encoded(PHOTO, "JPEG"),
    "progressive": encoded(PHOTO, "JPEG", progressive=True),
    "restarts": encoded(PHOTO, "JPEG", restart_marker_rows=1),
    "cmyk": encoded(Image.fromarray(PHOTO).convert("CMYK"), "JPEG"),
    "stray bytes": encoded(PHOTO, "JPEG").replace(b"\xff\xda", b"\0\0\0\xff\xda", 1),
    "zeros in the scan's header": encoded(PHOTO, "JPEG").replace(b"\x11\0\x3f\0", b"\x11\0\0\0"),
}


@pytest.mark.parametrize("content", SCANS.values(), ids=SCANS)
def test_a_jpeg_needs_all_its_pixels_but_no_end_marker(content):
    video = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(9000)
    for frame in Frame.whole, Preprocessing(size=16).frame:
        for trailer in b"", b"Panorama_Shot_Info\0\0SEFT", video, bytes(9000):
            found, expected = decode(content[:-2] + trailer, frame), decode(content, frame)
            np.testing.assert_array_equal(found.pixels, expected.pixels)
    last_scan = content.rindex(b"\xff\xda")
    for cut in content[:last_scan], content[:-3], content[:-40] + bytes(9000):
        with pytest.raises(ImageError, match="cannot be decoded"):
            pixels(cut)
    with pytest.raises(ImageError, match="cut short"):
        pixels(content[:-40] + b"\xff\xd9")


def with_bits(values, bits):
    return (values.astype(np.uint32) * (2**bits - 1) // 255).astype(np.uint16)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_fewer_bits_in_16_are_scaled(bits, channels):
    photo = PHOTO[..., :1] if channels == 1 else PHOTO
    values = with_bits(np.dstack([photo[..., ::-1], np.full((64, 96), 255)])[..., :channels], bits)
    for suffix, options in (
        (".png", []),
        (".tif", []),
        (".tif", [cv2.IMWRITE_TIFF_COMPRESSION, 1]),
    ):
        content = cv2.imencode(suffix, values, options)[1].tobytes()
        assert distance(pixels(content), photo) < 0.6


def test_the_depth_is_that_of_the_whole_image_unless_a_profile_gives_it():
    values = np.full((1500, 1000), 1000, np.uint16)
    values[-1] = 4095
    assert pixels(encoded(values))[[0, -1], 0, 0].tolist() == [62, 255]
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert pixels(encoded(values, icc_profile=srgb)).max() == 15


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", [b"sBIT", b"sRGB", b"cICP"])
def test_a_dark_png_that_states_its_range_stays_dark(name, channels):
    content = cv2.imencode(".png", np.full((4, 4, channels), 4000, np.uint16))[1].tobytes()
    body = name + {b"sBIT": b"\x0c" * channels, b"sRGB": b"\0", b"cICP": b"\1\x0d\0\1"}[name]
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    assert pixels(content).max() == 250
    assert pixels(content[:33] + chunk + content[33:]).max() == 15


@pytest.mark.parametrize(
    ("tags", "level"),
    [
        ({}, 250),
        ({ExifTags.Base.MaxSampleValue: 65535}, 3),
        ({ExifTags.Base.MaxSampleValue: 4095}, 62),
        ({ExifTags.Base.MaxSampleValue: 1}, 250),
        ({ExifTags.Base.SMaxSampleValue: 16383.0}, 15),
        ({ExifTags.Base.ImageDescription: '<OME><Pixels ID="0" SignificantBits="12">'}, 62),
    ],
)
def test_a_dark_tiff_that_states_its_range_stays_dark(tags, level):
    assert pixels(encoded(np.full((4, 4), 1000, np.uint16), "TIFF", tiffinfo=tags)).max() == level


def test_fewer_bits_that_cannot_be_scaled_are_refused():
    content = cv2.imencode(".png", with_bits(PHOTO, 12))[1].tobytes()
    with pytest.raises(ImageError, match="only 12 bits"):
        pixels(Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("bits", [12, 16])
def test_a_16_bit_tiff_in_which_white_is_zero(bits):
    content = encoded(with_bits(255 - PHOTO[..., 0], bits), "TIFF")
    black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
    assert distance(pixels(content.replace(black_is_zero, white_is_zero)), PHOTO[..., :1]) < 0.6
