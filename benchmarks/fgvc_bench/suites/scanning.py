"""How the time and memory of finding, checking and splitting photos grow with their number."""

import threading
import time
from pathlib import Path

import psutil
import simplejpeg

from fgvc.bundle.probes import probe_images
from fgvc_bench.harness.client import process_pool
from fgvc_bench.report.sections import Section
from fgvc_train.data import prepare_photos

_PER_CLASS = 100


def measure_scanning(scratch: Path, most: int) -> Section:
    folder, written, rows = scratch / "many", 0, []
    body = simplejpeg.encode_jpeg(probe_images(1, 64, 48)[0])
    for count in sorted({max(most // share, 2 * _PER_CLASS) for share in (10, 4, 1)}):
        for number in range(written, count):
            path = folder / str(number // _PER_CLASS) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(body + str(number).encode())  # Each has a digest of its own.
        written = count
        with process_pool(1) as pool:
            seconds, grown = pool.submit(_scan, folder).result()
        rows.append(
            {
                "Files": count,
                "Seconds": seconds,
                "µs a file": 1e6 * seconds / count,
                "Peak MB added": grown / 1e6,
                "Bytes a file": grown / count,
            }
        )
    note = (
        "The files are JPEGs of 64 x 48 pixels, so decoding takes little of the time. "
        "Each row is measured in a new process."
    )
    return Section(title="Scanning", notes=[note], rows=rows)


def _scan(folder: Path) -> tuple[float, int]:
    before, started = psutil.Process().memory_info().rss, time.monotonic()
    peak, done = before, threading.Event()

    def watch() -> None:
        # The system's own record of the peak starts from the parent's.
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    prepare_photos(folder, 0.1, 0).model_dump_json()
    done.set()
    return time.monotonic() - started, peak - before
