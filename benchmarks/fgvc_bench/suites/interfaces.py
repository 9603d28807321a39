"""Where one request's time goes, and what each way of calling a model achieves."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import numpy as np

import fgvc
from fgvc.bundle import Bundle
from fgvc.classifier import Classifier
from fgvc.classify.inputs import find_files
from fgvc.classify.job import Job
from fgvc.classify.output import ResultFile
from fgvc.errors import FgvcError
from fgvc_bench.harness.serving import running_server
from fgvc_bench.harness.stages import first_call, inputs_by_graph
from fgvc_bench.harness.timing import interleave
from fgvc_bench.report.sections import Chart, Section

_BATCH_FILES = 32
_BOUNDARY = "7d1f0c6e9b3a4f52a8e6"


def measure_interfaces(
    bundle: Bundle, runtime: str, bodies: Sequence[bytes], seconds: float
) -> list[Section]:
    with (
        fgvc.load(bundle.folder, runtime=runtime) as classifier,
        running_server(bundle.folder, "--runtime", runtime) as server,
        closing(HTTPConnection(urlsplit(server.url).netloc)) as connection,
    ):

        def post(route: str, body: bytes, kind: str = "image/jpeg") -> bytes:
            connection.request("POST", route, body, {"Content-Type": kind})
            if (response := connection.getresponse()).status != 200:
                raise FgvcError(f"The server refused a photo: {response.read().decode()}")
            return response.read()

        def in_turn(call: Callable[[bytes], object]) -> Callable[[], object]:
            photos = cycle(bodies)  # In step, so that each round compares one photo.
            return lambda: call(next(photos))

        calls = {
            "decode": in_turn(partial(first_call, bundle.manifest)),
            "python": in_turn(classifier.classify),
            "http": in_turn(lambda body: post("/classify", body)),
            "explained": in_turn(lambda body: post("/classify?explain=true", body)),
        }
        times = interleave(calls, seconds)
        count = max(1, round(seconds / times["python"].mean() / 2 / _BATCH_FILES)) * _BATCH_FILES
        many = list(islice(cycle(bodies), count))
        forms = [_form(many[at : at + _BATCH_FILES]) for at in range(0, count, _BATCH_FILES)]
        kind = f"multipart/form-data; boundary={_BOUNDARY}"
        batched = _duration(lambda: [post("/classify/batch", form, kind) for form in forms])
        listed = _duration(lambda: classifier.classify(many))
        to_csv, bare = _folder_and_bare(classifier, many)

    steps = {
        "Decoding": times["decode"],
        "Model and answer": times["python"] - times["decode"],
        "HTTP, with the client": times["http"] - times["python"],
        "explain=true adds": times["explained"] - times["http"],
    }
    rates = {
        "classify(photo)": 1 / times["python"].mean(),
        f"classify(list of {count})": count / listed,
        "POST /classify": 1 / times["http"].mean(),
        f"POST /classify/batch, {_BATCH_FILES} files": count / batched,
        "fgvc-classify to CSV, once started": count / to_csv,
        "The runtime alone": count / bare,
    }
    note = "One request at a time. Each step is the median of differences on one photo."
    if bundle.manifest.glances:
        note += " Cutting the zoom, with any further decoding, counts as the model's time."
    return [
        Section(
            title="Where a request's time goes",
            notes=[note],
            rows=[{"Step": step, "ms": 1000 * float(np.median(t))} for step, t in steps.items()],
            chart=Chart(kind="bars", x="ms", label="Step"),
        ),
        Section(
            title="One caller, through each interface",
            rows=[{"Call": call, "Photos/s": float(rate)} for call, rate in rates.items()],
        ),
    ]


def _folder_and_bare(classifier: Classifier, bodies: Sequence[bytes]) -> tuple[float, float]:
    """The seconds for these photos as files, and as pixels. Medians of alternate runs."""
    inputs = inputs_by_graph(classifier, bodies)
    with TemporaryDirectory() as scratch:
        job, out = Job(top_k=3), Path(scratch, "results.csv")
        for number, body in enumerate(bodies):
            Path(scratch, f"{number}.jpg").write_bytes(body)

        def to_csv() -> None:
            with ResultFile(out, job, classifier.manifest.version, resume=False) as file:
                for result in job.run(classifier, find_files([Path(scratch)], [out])):
                    file.add(result)
            out.unlink()

        def run_graphs() -> None:
            for graph, pixels in inputs.items():
                classifier.runtimes[graph].run(pixels)

        calls = to_csv, run_graphs
        folder, bare = np.median([[_duration(call) for call in calls] for _ in range(5)], axis=0)
    return folder, bare


def _form(files: Sequence[bytes]) -> bytes:
    head = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="file"\r\n\r\n'.encode()
    return b"".join(head + file + b"\r\n" for file in files) + f"--{_BOUNDARY}--\r\n".encode()


def _duration(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
