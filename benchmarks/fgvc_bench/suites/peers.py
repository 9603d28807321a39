"""fgvc with its defaults against a tuned LitServe, on the same weights, photos and cores."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fgvc
from fgvc._support.files import sha256
from fgvc._support.machine import usable_cores
from fgvc.answers import Answer
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import MAIN_GRAPH
from fgvc.errors import FgvcError
from fgvc_bench.harness.candidates import (
    Candidate,
    Setting,
    fgvc_server,
    first_stage_alone,
    litserve,
    nvjpeg_peer,
    pytorch_peer,
    same_file_peer,
    stub_peer,
)
from fgvc_bench.harness.client import Traffic, classify_all, client_processes, generate_load
from fgvc_bench.harness.scoring import are_correct
from fgvc_bench.harness.timing import percentiles
from fgvc_bench.harness.uploads import generated_uploads
from fgvc_bench.models.stub import stub_bundle
from fgvc_bench.report.sections import Chart, Section
from fgvc_export.checks.statistics import paired_difference
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

# The servers resize with different filters, so a few close calls fall differently.
_FEWEST_AGREEING = 0.75
_CLOSE_CALL = 0.02
_ON_CPU = "--device", "cpu"
_SAME_FILE = "The peer opens the same file, and chooses its own precision."


class _Reference(NamedTuple):
    labels: Sequence[str]
    exact: NDArray[np.bool_]  # which photos the FP32 graph gets right


@dataclass(frozen=True)
class Comparison:
    pool: ProcessPoolExecutor
    seconds: float
    rounds: int

    def on_cpu(self, run: Run, bundle: Bundle, scratch: Path, scored: bool) -> Iterator[Section]:
        """What a user gets with no flags, and with the bundle's INT8 or cascade if it has them.

        `scored` sends the run's own unseen photos, and adds each server's accuracy on them.
        """
        bodies, reference = _unseen_photos(run, bundle) if scored else (generated_uploads(), None)
        files = {
            v.name: bundle.folder / v.file
            for v in bundle.manifest.graphs[MAIN_GRAPH].variants
            if "tensorrt" not in v.runtimes
        }
        model, variant = _described(bundle), "bf16" if "bf16" in files else "fp32"
        plain = fgvc_server("fgvc", bundle, *_ON_CPU, "--variant", variant, "--no-cascade")
        peer = same_file_peer(run, files["fp32"])
        note = f"fgvc serves {variant}, as it would from an export with no flags. {_SAME_FILE}"
        pytorch = litserve("LitServe + PyTorch", pytorch_peer(run))
        yield self.compare(f"No flags: {model}", note, [plain, peer, pytorch], bodies, reference)
        yield self.compare(
            f"No flags, 12 MP uploads: {model}", note, [plain, peer], _large_uploads()
        )

        is_cascade = bundle.manifest.cascade_threshold is not None
        if "int8" not in files and not is_cascade:
            return
        fastest = fgvc_server("fgvc", bundle, *_ON_CPU)
        candidates = [fastest, same_file_peer(run, files.get("int8", files["fp32"]))]
        if is_cascade:
            alone = first_stage_alone(bundle, scratch / "alone")
            candidates += [
                fgvc_server("fgvc, first stage alone", alone, *_ON_CPU),
                fgvc_server("fgvc, full model alone", bundle, *_ON_CPU, "--no-cascade"),
            ]
        flags = " ".join(["--int8"] * ("int8" in files) + ["--cascade"] * is_cascade)
        note = f"fgvc serves the bundle's fastest variant. {_SAME_FILE}"
        yield self.compare(f"With {flags}: {model}", note, candidates, bodies, reference)
        if not is_cascade:  # A first stage would pass every generated image to the full model.
            title = f"With {flags}, 12 MP uploads: {model}"
            yield self.compare(title, note, candidates, _large_uploads())

    def on_gpu(self, run: Run, bundle: Bundle, device: str = "cuda") -> Section:
        return self.compare(
            f"Over HTTP: {_described(bundle)}",
            "fgvc runs with no flags. The peer decodes and resizes on the GPU, and runs the same "
            "network in FP16.",
            [fgvc_server("fgvc", bundle, "--device", device), nvjpeg_peer(run, device)],
            generated_uploads(),
        )

    def in_fp32(self, run: Run, bundle: Bundle) -> Section:
        file = bundle.folder / bundle.variants(MAIN_GRAPH, "cpu")["fp32"]
        return self.compare(
            f"FP32: {_described(bundle)}",
            "All compute the same FP32 network.",
            [
                fgvc_server("fgvc", bundle, *_ON_CPU, "--variant", "fp32", "--no-cascade"),
                same_file_peer(run, file, "f32"),
                litserve("LitServe + PyTorch", pytorch_peer(run)),
            ],
            generated_uploads(),
        )

    def without_model(self, size: int, scratch: Path) -> list[Section]:
        bundle = stub_bundle(scratch / "free", size)
        ours, peer = fgvc_server("fgvc", bundle, *_ON_CPU), stub_peer(bundle)
        theirs = litserve("LitServe", peer)
        drafting = litserve("LitServe + Pillow's draft", peer.model_copy(update={"draft": True}))
        note = f"Each photo is decoded and resized to {size} px, as for a fast GPU."
        return [
            self.compare("No model, 500 x 375 uploads", note, [ours, theirs], generated_uploads()),
            self.compare(
                "No model, 12 MP uploads",
                note,
                [ours, theirs, drafting],
                _large_uploads(),
            ),
        ]

    def compare(
        self,
        title: str,
        note: str,
        candidates: Sequence[Candidate],
        bodies: Sequence[bytes],
        reference: _Reference | None = None,
    ) -> Section:
        """Ratios are of the first candidate to each other one, within a round."""
        logger.info("\n%s", title)
        best = [self._best_setting(candidate, bodies) for candidate in candidates]
        # The same for all, and enough to keep each busy.
        connections = max(map(_connections, best))
        traffic: list[list[Traffic]] = [[] for _ in candidates]
        answers: list[list[Answer]] = []
        for round_ in range(self.rounds):
            for candidate, setting, results in zip(candidates, best, traffic, strict=True):
                with candidate.start(setting) as url:
                    if round_ == 0:
                        answers.append(classify_all(url, bodies))
                    results.append(self._saturate(url, connections, bodies, self.seconds))

        rows: list[dict[str, Any]] = []
        for candidate, setting, results, given in zip(
            candidates, best, traffic, answers, strict=True
        ):
            row = {
                "Server": candidate.name,
                "Workers, batch": "{}, {}".format(*setting) if setting else "its defaults",
                "Requests/s": median(result.per_second for result in results),
                **percentiles([t for result in results for t in result.latencies], 50, 99),
                "Agreeing %": 100 * _require_agreement(candidate, answers[0], given),
            }
            if rows:
                pairs = zip(traffic[0], results, strict=True)
                ratios = [ours.per_second / theirs.per_second for ours, theirs in pairs]
                row["fgvc / this"] = median(ratios)
                row["Range"] = f"{min(ratios):.2f} to {max(ratios):.2f}"
            if reference:
                correct = are_correct(given, reference.labels)
                row["Top-1 %"] = 100 * float(correct.mean())
                row["Against FP32 (95 %)"] = paired_difference(correct, reference.exact)
                row["Full model %"] = 100 * float(np.mean([a.stage == "full" for a in given]))
            rows.append(row)
        method = (
            f"The median of {self.rounds} alternating round(s) of {self.seconds:g} s, each on a "
            f"new server process. The load generator shares the {usable_cores()} cores. Uploads "
            f"average {sum(map(len, bodies)) / len(bodies) / 1000:,.0f} kB. Answers agree where "
            f"fgvc's top class is within {_CLOSE_CALL} of the other's highest probability."
        )
        if reference:
            method += (
                f" Accuracy is through each server, on {len(bodies)} photos that the run was not "
                f"trained on, where the FP32 graph has {reference.exact.mean():.1%}."
            )
        chart = Chart(kind="bars", x="Requests/s", label="Server")
        return Section(title=title, notes=[note, method], rows=rows, chart=chart)

    def _best_setting(self, candidate: Candidate, bodies: Sequence[bytes]) -> Setting | None:
        def rate(setting: Any) -> float:
            with candidate.start(setting) as url:
                found = self._saturate(
                    url, _connections(setting), bodies, self.seconds / 2
                ).per_second
            logger.info("%s, %d worker(s), batch %d: %.1f/s", candidate.name, *setting, found)
            return found

        only, *others = candidate.settings
        return max(candidate.settings, key=rate) if others else only

    def _saturate(
        self, url: str, connections: int, bodies: Sequence[bytes], seconds: float
    ) -> Traffic:
        traffic = generate_load(self.pool, client_processes(), url, bodies, connections, seconds)
        if traffic.failures:
            raise FgvcError(f"{traffic.failures} requests failed, so no rate can be given.")
        return traffic


def _described(bundle: Bundle) -> str:
    manifest = bundle.manifest
    return f"{manifest.method}, {manifest.backbone} at {manifest.preprocessing.size} px"


def _connections(setting: Setting | None) -> int:
    return max(16, 2 * setting.workers * setting.batch if setting else 0)


def _large_uploads() -> list[bytes]:
    return generated_uploads(4000, 3000, count=4)


def _unseen_photos(run: Run, bundle: Bundle) -> tuple[list[bytes], _Reference]:
    if bundle.manifest.weights_sha256 != sha256(run.weights_file):
        raise FgvcError(f"{bundle.folder} was not exported from {run.folder}.")
    photos = run.photos()
    unseen = photos.split("test") or photos.split("val")
    if not unseen:
        raise FgvcError(f"The run in {run.folder} has no photos. Use one from fgvc-train.")
    # Shuffled, since how many photos go on to the full model differs between classes.
    unseen = [unseen[i] for i in np.random.default_rng(0).permutation(len(unseen))]
    bodies = [(photos.root / photo.path).read_bytes() for photo in unseen]
    labels = [photo.label for photo in unseen]
    with fgvc.load(bundle.folder, variant="fp32", cascade=False) as classifier:
        return bodies, _Reference(labels, are_correct(classifier.classify(bodies), labels))


def _require_agreement(
    candidate: Candidate, ours: Sequence[Answer], theirs: Sequence[Answer]
) -> float:
    """The share of photos where our top class is theirs, or all but ties with theirs."""

    def agrees(our: Answer, their: Answer) -> bool:
        floor = their.probability - _CLOSE_CALL
        return any(p.label == our.label and p.probability >= floor for p in their.predictions)

    share = float(np.mean([agrees(*pair) for pair in zip(ours, theirs, strict=True)]))
    if share < _FEWEST_AGREEING:
        raise FgvcError(
            f"{candidate.name} agrees with fgvc on only {share:.0%} of the photos, so their "
            "speeds cannot be compared."
        )
    return share
