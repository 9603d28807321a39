"""Run the demo or the tests with nothing but Python. The first use installs fgvc into .venv.

python3 bootstrap.py demo [--data DIR] [--port 8000]
python3 bootstrap.py test [PYTEST ARGUMENTS]
python3 bootstrap.py lint
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
OLDEST_PYTHON = (3, 11)
OLDEST_DRIVER = 580  # for CUDA 13
CONSTRAINTS = ROOT / "constraints.txt"
# What that file was resolved for. Elsewhere, pip takes the newest versions that fit.
CONSTRAINED = ("linux", "x86_64", (3, 11))

# The extra that each task needs, and its commands.
TASKS = {
    "demo": ("bench", [["fgvc-demo"]]),
    "test": ("dev", [["pytest"]]),
    "lint": ("dev", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]]),
}


def has_usable_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.run(query, capture_output=True, text=True).stdout.partition(".")[0]
    if driver.isdigit() and int(driver) < OLDEST_DRIVER:
        print(f"The NVIDIA driver is r{driver}. Using the CPU: a GPU needs r{OLDEST_DRIVER}.")
    return driver.isdigit() and int(driver) >= OLDEST_DRIVER


def install(extra: str) -> None:
    """Does nothing if these extras are already there, from this pyproject.toml and these pins."""
    runtime = "gpu" if has_usable_gpu() else "cpu"
    sources = (ROOT / "pyproject.toml").read_bytes() + CONSTRAINTS.read_bytes()
    project = hashlib.sha256(sources).hexdigest()[:12]
    receipt = ENVIRONMENT / f"installed-{runtime}-{extra}-{project}"
    if receipt.exists():
        return
    print(f"Installing fgvc[{extra},{runtime}] into {ENVIRONMENT}", flush=True)
    if not shutil.which("pip", path=PROGRAMS):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip = [str(PROGRAMS / "python"), "-m", "pip", "--quiet"]
    stale = list(ENVIRONMENT.glob("installed-*"))
    if any(not path.name.startswith(f"installed-{runtime}-") for path in stale):
        # The two packages share a folder, so neither survives the other.
        subprocess.run([*pip, "uninstall", "--yes", "onnxruntime", "onnxruntime-gpu"], check=True)
        for path in stale:
            path.unlink()
    words = ["install", "--editable", f".[{extra},{runtime}]"]
    if (sys.platform, platform.machine(), sys.version_info[:2]) == CONSTRAINED:
        words += ["--constraint", str(CONSTRAINTS)]
    subprocess.run([*pip, *words], cwd=ROOT, check=True)
    receipt.touch()


def main(arguments: list[str]) -> None:
    if not arguments or arguments[0] not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"fgvc needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    task, *rest = arguments
    extra, commands = TASKS[task]
    try:
        install(extra)
        for program, *words in commands:
            # The demo's --data is relative to where the user stands.
            folder = None if task == "demo" else ROOT
            subprocess.run([str(PROGRAMS / program), *words, *rest], cwd=folder, check=True)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(sys.argv[1:])
