"""Good photos in little memory. Each case has a process of its own, and limits only that."""

import io
import subprocess
import sys

import pytest
from PIL import Image

from fgvc.images import decode
from fgvc.images.framing import Preprocessing
from fgvc.images.jpeg import held_bytes
from tests.support import encoded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")

STATUS = """
import re, sys
def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def output_of(program, *arguments):
    words = [sys.executable, "-c", STATUS + program, *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize(
    ("options", "bytes_per_pixel"),
    [({}, 0), ({"progressive": True}, 3), ({"progressive": True, "subsampling": "4:4:4"}, 6)],
)
def test_a_jpeg_asks_for_the_memory_that_it_takes(tmp_path, options, bytes_per_pixel):
    """Phones append a grey gain map, whose scan is not one of the photo's."""
    gain_map = encoded(Image.new("L", (8, 8)), "JPEG")
    content = encoded(Image.new("RGB", (4000, 3000), "teal"), "JPEG", **options) + gain_map
    asked = []
    decode(content, Preprocessing(size=32).frame, lambda count, size: asked.append(size / count))
    assert asked == [pytest.approx(bytes_per_pixel, abs=0.2)]
    (photo := tmp_path / "photo.jpg").write_bytes(content)
    program = """
from fgvc.images.framing import Preprocessing
from fgvc.images import decode
before = status("VmHWM")
decode(sys.argv[1], Preprocessing(size=32).frame)
print(status("VmHWM") - before)
"""
    assert int(*output_of(program, photo)) < asked[0] * 12e6 + 2**24


def test_a_jpeg_with_a_scan_for_each_component_is_held_whole():
    content = encoded(Image.new("RGB", (40, 30)), "JPEG", subsampling="4:4:4")
    partial = content.replace(b"\xff\xda\0\x0c\x03", b"\xff\xda\0\x0c\x01")
    header = Image.open(io.BytesIO(content))
    assert [held_bytes(header, file) for file in (content, partial)] == [0, 6 * 40 * 30]


def test_a_decoder_that_runs_out_of_memory_does_not_blame_the_image(tmp_path):
    image = Image.new("RGB", (3000, 2000), "teal")
    options = {"progressive": True, "subsampling": "4:4:4", "speed": 10, "method": 0}
    for suffix in "jpg", "png", "webp", "avif", "tif":
        image.save(tmp_path / f"photo.{suffix}", **options)
    program = """
import resource
from fgvc.images.framing import Preprocessing
from fgvc.images import decode
from PIL import Image
Image.init()
for path in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + 2**23, resource.RLIM_INFINITY))
    try:
        decode(path, Preprocessing(size=32).frame)
    except Exception as error:
        print(isinstance(error, MemoryError))
"""
    assert output_of(program, *tmp_path.iterdir()) == ["True"] * 5


@pytest.mark.slow
def test_many_threads_stay_within_a_containers_memory(bundle_of, tmp_path):
    """The container's quota and cores are stand-ins. The memory is measured."""
    Image.new("RGB", (6000, 4000), "teal").save(large := tmp_path / "large.png")
    Image.new("RGB", (12_000, 9000), "teal").save(huge := tmp_path / "huge.png", compress_level=1)
    program = """
import fgvc._support.machine
fgvc._support.machine.memory_quota, fgvc._support.machine.usable_cores = lambda: 2**29, lambda: 12
classifier = fgvc.load(sys.argv[1], threads=1)
*answers, last = classifier.classify_each(sys.argv[2:])
print(len({answer.label for answer in answers}), last.code, status("VmHWM") < 2**29)
"""
    found = output_of(program, bundle_of("dcl").folder, *[large] * 12, huge)
    assert found == ["1", "too_many_pixels", "True"]


@pytest.mark.slow
def test_the_command_classifies_large_photos_under_ulimit(bundle_of, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number in range(6):
        Image.new("RGB", (8000, 6000)).save(photos / f"{number}.jpg", progressive=True)
    program = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from fgvc.classify.cli import main
main()
"""
    found = output_of(program, bundle_of("dcl").folder, photos, "--out", tmp_path / "out.csv")
    assert found[:2] == ["Classified", "6"]
