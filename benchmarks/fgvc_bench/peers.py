"""fgvc beside LitServe: the same weights, photos and cores, each at its best settings."""

import logging
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fgvc
from fgvc.answers import Answer
from fgvc.bundle import Bundle
from fgvc.errors import FgvcError
from fgvc.files import sha256
from fgvc.machine import usable_cores
from fgvc_bench.client import Traffic, classify_all, client_processes, generate_load
from fgvc_bench.contenders import (
    Contender,
    Setting,
    fgvc_server,
    first_stage_alone,
    free_peer,
    int8_peer,
    litserve,
    pytorch_peer,
)
from fgvc_bench.free import free_bundle
from fgvc_bench.report import Chart, Section
from fgvc_bench.scoring import are_correct
from fgvc_bench.timing import percentiles
from fgvc_bench.uploads import generated_uploads
from fgvc_export.statistics import paired_difference
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

# The servers resize with different filters, so a few close calls fall differently.
_FEWEST_AGREEING = 0.75
_CLOSE_CALL = 0.02


class _Truth(NamedTuple):
    labels: Sequence[str]
    exact: NDArray[np.bool_]  # which photos the FP32 graph gets right


@dataclass(frozen=True)
class Race:
    pool: ProcessPoolExecutor
    seconds: float
    rounds: int

    def exact(self, run: Run, bundle: Bundle) -> Section:
        config = run.config
        return self.compare(
            f"FP32: {config.backbone} at {config.size} px",
            "Both compute the same FP32 network.",
            [
                fgvc_server("fgvc", bundle, "--variant", "fp32", "--no-cascade"),
                litserve("LitServe + PyTorch", pytorch_peer(run)),
            ],
            generated_uploads(),
        )

    def trained(self, run: Run, bundle: Bundle, scratch: Path) -> Section:
        if bundle.manifest.weights_sha256 != sha256(run.weights_file):
            raise FgvcError(f"{bundle.folder} was not exported from {run.folder}.")
        photos, config = run.photos(), run.config
        unseen = photos.split("test") or photos.split("val")
        if not unseen:
            raise FgvcError(f"The run in {run.folder} has no photos. Use one from fgvc-train.")
        # Shuffled, since how many photos go on to the full model differs between classes.
        unseen = [unseen[i] for i in np.random.default_rng(0).permutation(len(unseen))]
        contenders = [fgvc_server("fgvc", bundle)]
        if bundle.manifest.cascade_threshold is not None:
            alone = first_stage_alone(bundle, scratch / "alone")
            parts = (
                fgvc_server("fgvc, first stage alone", alone),
                fgvc_server("fgvc, full model alone", bundle, "--no-cascade"),
            )
            contenders += [part._replace(settings=()) for part in parts]
        contenders += [
            litserve("LitServe + ONNX Runtime INT8", int8_peer(run, scratch / "peer.onnx")),
            litserve("LitServe + PyTorch", pytorch_peer(run)),
        ]
        bodies = [(photos.root / photo.path).read_bytes() for photo in unseen]
        labels = [photo.label for photo in unseen]
        with fgvc.load(bundle.folder, runtime="cpu", variant="fp32", cascade=False) as classifier:
            exact = are_correct(classifier.classify(bodies), labels)
        return self.compare(
            f"Within the accuracy budget: {config.method}, {config.backbone} at {config.size} px",
            "fgvc serves the bundle's fastest variant. Accuracy is through each server, on the "
            f"run's {len(unseen)} {unseen[0].split} photos, where the FP32 graph has "
            f"{exact.mean():.1%}.",
            contenders,
            bodies,
            _Truth(labels, exact),
        )

    def free(self, size: int, scratch: Path) -> list[Section]:
        bundle = free_bundle(scratch / "free", size)
        ours, peer = fgvc_server("fgvc", bundle), free_peer(bundle)
        theirs = litserve("LitServe", peer)
        drafting = litserve("LitServe + Pillow's draft", peer.model_copy(update={"draft": True}))
        note = f"Each photo is decoded and resized to {size} px, as for a fast GPU."
        return [
            self.compare("No model, 500 x 375 uploads", note, [ours, theirs], generated_uploads()),
            self.compare(
                "No model, 12 MP uploads",
                note,
                [ours, theirs, drafting],
                generated_uploads(4000, 3000, count=4),
            ),
        ]

    def compare(
        self,
        title: str,
        note: str,
        contenders: Sequence[Contender],
        bodies: Sequence[bytes],
        truth: _Truth | None = None,
    ) -> Section:
        """Ratios are of the first contender to each other one, within a round."""
        logger.info("\n%s", title)
        best: list[Setting] = []
        for contender in contenders:
            best.append(self._best_setting(contender, bodies) if contender.settings else best[0])
        traffic: list[list[Traffic]] = [[] for _ in contenders]
        answers: list[list[Answer]] = []
        for round_ in range(self.rounds):
            for contender, setting, results in zip(contenders, best, traffic, strict=True):
                with contender.start(setting) as url:
                    if round_ == 0:
                        answers.append(classify_all(url, bodies))
                    results.append(self._saturate(url, setting, bodies, self.seconds))

        rows: list[dict[str, Any]] = []
        for contender, setting, results, given in zip(
            contenders, best, traffic, answers, strict=True
        ):
            row = {
                "Server": contender.name,
                "Workers": setting.workers,
                "Batch": setting.batch,
                "Requests/s": median(result.per_second for result in results),
                **percentiles([t for result in results for t in result.latencies], 50, 99),
                "Agreeing %": 100 * _require_agreement(contender, answers[0], given),
            }
            if rows:
                pairs = zip(traffic[0], results, strict=True)
                ratios = [ours.per_second / theirs.per_second for ours, theirs in pairs]
                row["fgvc / this"] = median(ratios)
                row["Range"] = f"{min(ratios):.2f} to {max(ratios):.2f}"
            if truth:
                correct = are_correct(given, truth.labels)
                row["Top-1 %"] = 100 * float(correct.mean())
                row["Against FP32 (95 %)"] = paired_difference(correct, truth.exact)
                row["Full model %"] = 100 * float(np.mean([a.stage == "full" for a in given]))
            rows.append(row)
        method = (
            f"The median of {self.rounds} alternating round(s) of {self.seconds:g} s, each on a "
            f"new server process. The load generator shares the {usable_cores()} cores. Uploads "
            f"average {sum(map(len, bodies)) / len(bodies) / 1000:,.0f} kB. Answers agree where "
            f"fgvc's top class is within {_CLOSE_CALL} of the other's highest probability."
        )
        chart = Chart(kind="bars", x="Requests/s", label="Server")
        return Section(title=title, notes=[note, method], rows=rows, chart=chart)

    def _best_setting(self, contender: Contender, bodies: Sequence[bytes]) -> Setting:
        def rate(setting: Setting) -> float:
            with contender.start(setting) as url:
                found = self._saturate(url, setting, bodies, self.seconds / 2).per_second
            logger.info("%s, %d worker(s), batch %d: %.1f/s", contender.name, *setting, found)
            return found

        only, *others = contender.settings
        return max(contender.settings, key=rate) if others else only

    def _saturate(
        self, url: str, setting: Setting, bodies: Sequence[bytes], seconds: float
    ) -> Traffic:
        connections = max(16, 2 * setting.workers * setting.batch)
        traffic = generate_load(self.pool, client_processes(), url, bodies, connections, seconds)
        if traffic.failures:
            raise FgvcError(f"{traffic.failures} requests failed, so no rate can be given.")
        return traffic


def _require_agreement(
    contender: Contender, ours: Sequence[Answer], theirs: Sequence[Answer]
) -> float:
    """The share of photos where our top class is theirs, or all but ties with theirs."""

    def agrees(our: Answer, their: Answer) -> bool:
        floor = their.probability - _CLOSE_CALL
        return any(p.label == our.label and p.probability >= floor for p in their.predictions)

    share = float(np.mean([agrees(*pair) for pair in zip(ours, theirs, strict=True)]))
    if share < _FEWEST_AGREEING:
        raise FgvcError(
            f"{contender.name} agrees with fgvc on only {share:.0%} of the photos, so their "
            "speeds cannot be compared."
        )
    return share
