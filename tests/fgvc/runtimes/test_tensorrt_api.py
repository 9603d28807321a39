"""An API check: the runtime's calls are held to the signatures of TensorRT's real bindings.

Nothing is built or run, so this is no GPU test. The bindings are proprietary, so they and the stubs
made from them stay in pytest's cache.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fgvc

pytestmark = pytest.mark.slow

PACKAGE = Path(fgvc.__file__).parent
VERSIONS = {10: "10.16.1.11", 11: "11.4.0.106"}

# The bindings import once these libraries define these functions, even if each returns null.
LIBRARIES = ("nvinfer", "nvinfer_plugin", "nvonnxparser")
FUNCTIONS = (
    "createInferBuilder_INTERNAL",
    "createInferRefitter_INTERNAL",
    "createInferRuntime_INTERNAL",
    "createNvOnnxParser_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "getBuilderPluginRegistry",
    "getNvOnnxParserVersion",
    "getPluginRegistry",
    "initLibNvInferPlugins",
)

STUB_REPAIRS = {
    # Not Python: a keyword as a name, and a required parameter after optional ones.
    r", in:": ", in_:",
    r"(def add_scale_nd\(.*), channel_axis": r"\1, *, channel_axis",
    # Before Python 3.12 the buffer protocol has no method for the generator to find.
    r"(?s)(class IHostMemory:\s+\"\"\"[^\"]*buffer protocol[^\"]*\"\"\"\n)": (
        r"\1    def __buffer__(self, flags: int, /) -> memoryview: ...\n"
    ),
}

# name -> (a passage of the runtime, what replaces it, the complaint that must follow)
MISTAKES = {
    "flag_removed_in_10": ("BuilderFlag.TF32", "BuilderFlag.STRICT_TYPES", "STRICT_TYPES"),
    "flag_removed_in_11": ("BuilderFlag.TF32", "BuilderFlag.FP16", "FP16"),
    "attribute_removed_in_10": (".device_memory_size_v2", ".num_bindings", "num_bindings"),
    "method_removed_in_10": (".execute_async_v3", ".execute_async_v2", "execute_async_v2"),
    "wrong_keyword": (
        "set_shape(name, low, high, high)",
        "set_shape(name, low, high, top=high)",
        "top",
    ),
    "missing_argument": ("(self._scratch, self._scratch_bytes)", "(self._scratch)", "size"),
    "wrong_type": ("parse_from_file(str(path))", "parse_from_file(path)", "Path"),
}


def lacking(reason):
    (pytest.fail if "CI" in os.environ else pytest.skip)(f"No TensorRT API check: {reason}")


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=600, **options)


def succeed(*words, **options):
    result = run(*words, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def installed_bindings(version, cache):
    folder = cache / f"{version}-{sys.implementation.cache_tag}-{platform.machine()}"
    if not folder.exists():
        partial, wheel = cache / f"partial-{os.getpid()}", f"tensorrt-cu13-bindings=={version}"
        options = ("--no-deps", "--only-binary", ":all:", "--target", partial)
        pip = run(sys.executable, "-m", "pip", "install", *options, wheel)
        if pip.returncode:
            lacking(f"pip cannot install {wheel} here. {pip.stderr}")
        partial.rename(folder)
    return folder


def write_stubs(major, bindings, work):
    """The package `tensorrt_<major>` in `work`: its own `__init__`, over a generated stub."""
    build = work / f"build_{major}"
    build.mkdir()
    source = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in FUNCTIONS)
    for library in LIBRARIES:
        path = build / f"lib{library}.so.{major}"
        succeed("cc", "-shared", "-fPIC", "-o", path, "-xc", "-", input=source)
    environment = os.environ | {"LD_LIBRARY_PATH": str(build), "PYTHONPATH": str(bindings)}
    generator = (sys.executable, "-m", "pybind11_stubgen", "--ignore-all-errors")
    succeed(*generator, "-o", build, "tensorrt_bindings.tensorrt", env=environment)

    stub = (build / "tensorrt_bindings" / "tensorrt.pyi").read_text()
    for fault, repair in STUB_REPAIRS.items():
        stub = re.sub(fault, repair, stub)
    package = work / f"tensorrt_{major}"
    package.mkdir()
    (package / "tensorrt.pyi").write_text(stub)
    shutil.copy(bindings / "tensorrt_bindings" / "__init__.py", package)


def write_copies(major, work):
    source = (PACKAGE / "runtimes" / "tensorrt.py").read_text()
    source = source.replace("import tensorrt as", f"import tensorrt_{major} as")
    (work / f"unchanged_{major}.py").write_text(source)
    for name, (passage, mistake, _) in MISTAKES.items():
        assert passage in source, f"The runtime has changed: plant {name} elsewhere."
        (work / f"{name}_{major}.py").write_text(source.replace(passage, mistake))


@pytest.fixture(scope="module")
def complaints(pytestconfig, tmp_path_factory):
    """mypy's errors for one copy of the runtime. A single run checks all copies and versions."""
    if sys.platform != "linux":
        lacking("its placeholder libraries are for Linux.")
    if shutil.which("cc") is None:
        lacking("there is no C compiler named cc.")
    cache, work = pytestconfig.cache.mkdir("tensorrt"), tmp_path_factory.mktemp("tensorrt")
    for major, version in VERSIONS.items():
        write_stubs(major, installed_bindings(version, cache), work)
        write_copies(major, work)
    shutil.copytree(PACKAGE, work / "fgvc", ignore=shutil.ignore_patterns("__pycache__"))
    # Imports are read for their types, but their own errors, the stubs' included, are not shown.
    options = ("--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports")
    copies = [path.name for path in work.glob("*.py")]
    mypy = run(sys.executable, "-m", "mypy", "--config-file=", *options, *copies, cwd=work)
    assert f"checked {len(copies)} source files" in mypy.stdout, mypy.stdout + mypy.stderr
    return lambda name, major: re.findall(rf"(?m)^{name}_{major}\.py:(\d+: error: .*)", mypy.stdout)


@pytest.mark.parametrize("major", VERSIONS)
def test_every_call_matches_the_bindings(complaints, major):
    assert complaints("unchanged", major) == []


@pytest.mark.parametrize("major", VERSIONS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught_by_the_versions_that_it_breaks(complaints, mistake, major):
    found = complaints(mistake, major)
    if (mistake, major) == ("flag_removed_in_11", 10):
        assert found == []
    else:
        assert any(f'"{MISTAKES[mistake][2]}"' in line for line in found), found
