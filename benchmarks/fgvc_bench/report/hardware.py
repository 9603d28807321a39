"""The hardware and versions that every report names."""

import platform
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import cpuinfo

from fgvc._support.machine import usable_cores

_PACKAGES = (
    *("fgvc", "torch", "timm", "onnxruntime", "onnxruntime-gpu", "openvino"),
    "tensorrt-cu13",
    *("cuda-bindings", "fastapi", "uvicorn", "simplejpeg", "opencv-python-headless", "pillow"),
    "litserve",
)
_NOTABLE_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile")


def describe_machine() -> dict[str, str]:
    cpu = cpuinfo.get_cpu_info()
    flags = [flag for flag in _NOTABLE_FLAGS if flag in cpu.get("flags", ())]
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return {
        "CPU": ", ".join(
            [cpu.get("brand_raw", platform.machine()), f"{usable_cores()} cores", *flags]
        ),
        "GPU": _gpus() or "none",
        "System": f"{platform.system()} {platform.machine()}",
        "Versions": ", ".join(versions),
    }


def _gpus() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return "; ".join(result.stdout.splitlines()) if result.returncode == 0 else ""
