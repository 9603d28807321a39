"""fgvc with its defaults against a tuned LitServe, on the same photos and cores."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby, product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from fgvc._support.machine import usable_cores
from fgvc.answers import Answer
from fgvc.bundle import Bundle
from fgvc.errors import FgvcError
from fgvc_bench.harness.candidates import (
    Candidate,
    Setting,
    fgvc_server,
    file_peer,
    first_stage_alone,
    litserve,
    nvjpeg_peer,
    pytorch_peer,
    stub_peer,
)
from fgvc_bench.harness.client import Traffic, classify_all, client_processes, generate_load
from fgvc_bench.harness.contest import Contest, Uploads, cpu_files
from fgvc_bench.harness.scoring import are_correct
from fgvc_bench.harness.timing import percentiles
from fgvc_bench.harness.uploads import generated_uploads
from fgvc_bench.models.stub import stub_bundle
from fgvc_bench.report.sections import Chart, Section, network_of
from fgvc_export.checks.statistics import paired_difference
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

# The servers resize with different filters, so a few close calls fall differently.
_FEWEST_AGREEING = 0.75
_CLOSE_CALL = 0.02
# Enough for full batches in both stages of a cascade.
_FEWEST_CLIENTS = 32
_ON_CPU = "--device", "cpu"


@dataclass
class _Result:
    """Of one server on one set of uploads."""

    candidate: Candidate
    setting: Setting | None
    answers: list[Answer] = field(default_factory=list)
    traffic: list[Traffic] = field(default_factory=list)  # of each round


@dataclass(frozen=True)
class Comparison:
    pool: ProcessPoolExecutor
    seconds: float
    rounds: int

    def on_cpu(self, contest: Contest, scratch: Path) -> Iterator[Section]:
        """What a user gets with no flags, and with the bundle's INT8 or cascade if it has them."""
        bundle = contest.ours.bundle
        if bundle.manifest.glances:
            for precision in contest.precisions:
                yield from self._zoom_against_one_pass(contest, precision)
            return
        files, run = cpu_files(bundle), contest.ours.run
        same_file = "The peer opens the same file, and chooses its own precision."
        if "float" in contest.precisions:
            variant = _float_variant(bundle)
            candidates = [
                fgvc_server("fgvc", bundle, *_ON_CPU, "--variant", variant, "--no-cascade"),
                file_peer(pytorch_peer(run), files["fp32"]),
                litserve("LitServe + PyTorch", pytorch_peer(run)),
            ]
            note = f"fgvc serves {variant}, as it would from an export with no flags. {same_file}"
            yield from self.compare("No flags", bundle, note, candidates, contest.uploads)

        has_int8, is_cascade = "int8" in files, bundle.manifest.cascade_threshold is not None
        if not ("int8" in contest.precisions if has_int8 else is_cascade):
            return
        candidates = [
            fgvc_server("fgvc", bundle, *_ON_CPU),
            file_peer(pytorch_peer(run), files.get("int8", files["fp32"])),
        ]
        if is_cascade:
            alone = first_stage_alone(bundle, scratch / "alone")
            candidates += [
                fgvc_server("fgvc, first stage alone", alone, *_ON_CPU),
                fgvc_server("fgvc, full model alone", bundle, *_ON_CPU, "--no-cascade"),
            ]
        flags = " ".join(["--int8"] * has_int8 + ["--cascade"] * is_cascade)
        note = f"fgvc serves the bundle's fastest variant. {same_file}"
        yield from self.compare(f"With {flags}", bundle, note, candidates, contest.uploads)

    def _zoom_against_one_pass(self, contest: Contest, precision: str) -> list[Section]:
        bundle, theirs = contest.ours.bundle, contest.theirs
        file, flags = "int8" if precision == "int8" else "fp32", list(_ON_CPU)
        note = "fgvc runs with no flags."
        if precision == "float" and "int8" in cpu_files(bundle):
            flags += ["--variant", _float_variant(bundle)]
            note = f"fgvc serves {flags[-1]}, as it would from an export with no flags."
        plain = pytorch_peer(theirs.run)
        usual, size = plain.preprocessing.size, bundle.manifest.preprocessing.size
        crop = plain.preprocessing.model_copy(update={"size": size})
        smaller = plain.model_copy(update={"preprocessing": crop})
        peer = file_peer(plain, cpu_files(theirs.bundle)[file])
        usual_peer = peer._replace(name=f"{peer.name}, one pass at {usual} px")
        candidates = [
            fgvc_server("fgvc", bundle, *flags),
            usual_peer,
            fgvc_server("fgvc --no-cascade", bundle, *flags, "--no-cascade"),
            file_peer(smaller, cpu_files(bundle)[file])._replace(
                name=f"{peer.name}, fgvc's full model at {size} px", tuned_as=usual_peer
            ),
        ]
        note += (
            f" The peer runs {network_of(theirs.bundle.manifest)} on the central crop, and chooses "
            "its own precision. Where it runs fgvc's full model instead, with the same crop and "
            "settings, it shows what a smaller input alone gains."
        )
        title = "With --int8" if precision == "int8" else "No flags"
        return self.compare(title, bundle, note, candidates, contest.uploads)

    def on_gpu(
        self, peer: Run, bundle: Bundle, bodies: Sequence[bytes], device: str = "cuda"
    ) -> Section:
        note = (
            "fgvc runs with no flags. The peer decodes and resizes on the GPU, and makes one pass "
            f"of {peer.config.backbone} at {peer.config.size} px in FP16."
        )
        candidates = [fgvc_server("fgvc", bundle, "--device", device), nvjpeg_peer(peer, device)]
        return self.compare("Over HTTP", bundle, note, candidates, [Uploads("", bodies)])[0]

    def in_fp32(self, run: Run, bundle: Bundle) -> Section:
        candidates = [
            fgvc_server("fgvc", bundle, *_ON_CPU, "--variant", "fp32", "--no-cascade"),
            file_peer(pytorch_peer(run), cpu_files(bundle)["fp32"], "f32"),
            litserve("LitServe + PyTorch", pytorch_peer(run)),
        ]
        note, uploads = "All compute the same FP32 network.", Uploads("", generated_uploads())
        return self.compare("FP32", bundle, note, candidates, [uploads])[0]

    def without_model(self, size: int, scratch: Path) -> list[Section]:
        bundle = stub_bundle(scratch / "free", size)
        ours, peer = fgvc_server("fgvc", bundle, *_ON_CPU), stub_peer(bundle)
        theirs = litserve("LitServe", peer)
        drafting = litserve("LitServe + Pillow's draft", peer.model_copy(update={"draft": True}))
        note = f"Each photo is decoded and resized to {size} px, as for a fast GPU."
        large = Uploads("12 MP uploads", generated_uploads(4000, 3000, count=4))
        small = Uploads("500 x 375 uploads", generated_uploads(), servers=2)
        return self.compare("No model", None, note, [ours, theirs, drafting], [small, large])

    def compare(
        self,
        case: str,
        bundle: Bundle | None,
        note: str,
        candidates: Sequence[Candidate],
        uploads: Sequence[Uploads],
    ) -> list[Section]:
        """A section for each set of uploads. The first candidate is fgvc, serving `bundle`."""
        model = f": {bundle.manifest.method}, {network_of(bundle.manifest)}" if bundle else ""
        logger.info("\n%s%s", case, model)
        results: dict[Uploads, dict[str, _Result]] = defaultdict(dict)  # by the server's name
        for number, candidate in enumerate(candidates):
            own = [sent for sent in uploads if number < (sent.servers or len(candidates))]
            if like := candidate.tuned_as:
                best = [results[sent][like.name].setting for sent in own]
            else:
                best = self._best_settings(candidate, own)
            for sent, setting in zip(own, best, strict=True):
                results[sent][candidate.name] = _Result(candidate, setting)

        for _, candidate in product(range(self.rounds), candidates):
            due = [(s, r[candidate.name]) for s, r in results.items() if candidate.name in r]
            # Starting takes longer than measuring, so one process serves all that suit its setting.
            for setting, group in groupby(due, lambda pair: pair[1].setting):
                with candidate.start(setting) as url:
                    for sent, result in group:
                        result.answers = result.answers or classify_all(url, sent.bodies)
                        # The same for all, and enough to keep each busy.
                        connections = max(_connections(r.setting) for r in results[sent].values())
                        traffic = self._saturate(url, connections, sent.bodies, self.seconds)
                        result.traffic.append(traffic)

        same_network = not (bundle and bundle.manifest.glances)
        return [
            Section(
                title=", ".join(filter(None, (case, sent.name))) + model,
                notes=[note, self._method(sent, same_network)],
                rows=_rows(list(results[sent].values()), sent, same_network),
                chart=Chart(kind="bars", x="Requests/s", label="Server"),
            )
            for sent in uploads
        ]

    def _method(self, sent: Uploads, same_network: bool) -> str:
        count = len(sent.bodies)
        method = (
            f"The median of {self.rounds} alternating round(s) of {self.seconds:g} s, each on a "
            f"new server process. The load generator shares the {usable_cores()} cores. Uploads "
            f"average {sum(map(len, sent.bodies)) / count / 1000:,.0f} kB."
        )
        if same_network:
            method += (
                f" Answers agree where fgvc's top class is within {_CLOSE_CALL} of the other's "
                "highest probability."
            )
        if sent.labels:
            method += f" Accuracy is through each server, on {count} photos that none trained on."
        if sent.exact is not None:
            method += f" The FP32 graph has {sent.exact.mean():.1%}."
        return method

    def _best_settings(
        self, candidate: Candidate, uploads: Sequence[Uploads]
    ) -> list[Setting | None]:
        """For each set of uploads."""

        def rates(setting: Any) -> list[float]:
            with candidate.start(setting) as url:
                found = [
                    self._saturate(
                        url, _connections(setting), s.bodies, self.seconds / 2
                    ).per_second
                    for s in uploads
                ]
            listed = " and ".join(f"{rate:.1f}/s" for rate in found)
            logger.info("%s, %d worker(s), batch %d: %s", candidate.name, *setting, listed)
            return found

        settings = candidate.settings
        if len(settings) == 1:
            return [settings[0]] * len(uploads)
        return [settings[best] for best in np.argmax(list(map(rates, settings)), axis=0)]

    def _saturate(
        self, url: str, connections: int, bodies: Sequence[bytes], seconds: float
    ) -> Traffic:
        traffic = generate_load(self.pool, client_processes(), url, bodies, connections, seconds)
        if traffic.failures:
            raise FgvcError(f"{traffic.failures} requests failed, so no rate can be given.")
        return traffic


def _rows(results: Sequence[_Result], sent: Uploads, same_network: bool) -> list[dict[str, Any]]:
    """Ratios are of the first server to each other one, within a round."""
    ours, rows = results[0], []
    for result in results:
        setting, answers = result.setting, result.answers
        row = {
            "Server": result.candidate.name,
            "Workers, batch": "{}, {}".format(*setting) if setting else "its defaults",
            "Requests/s": median(traffic.per_second for traffic in result.traffic),
            **percentiles([t for traffic in result.traffic for t in traffic.latencies], 50, 99),
        }
        if same_network:
            row["Agreeing %"] = 100 * _require_agreement(result.candidate, ours.answers, answers)
        if sent.labels:
            correct = are_correct(answers, sent.labels)
            row["Top-1 %"] = 100 * float(correct.mean())
            if sent.exact is not None:
                row["Against FP32 (95 %)"] = paired_difference(correct, sent.exact)
            elif result is not ours:
                own = are_correct(ours.answers, sent.labels)
                row["Against fgvc (95 %)"] = paired_difference(correct, own)
        if any(answer.stage == "small" for answer in ours.answers) or not same_network:
            row["Full model %"] = 100 * float(np.mean([a.stage == "full" for a in answers]))
        if result is not ours:
            pairs = zip(ours.traffic, result.traffic, strict=True)
            ratios = [our.per_second / their.per_second for our, their in pairs]
            row["fgvc / this"] = median(ratios)
            row["Range"] = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append(row)
    return rows


def _float_variant(bundle: Bundle) -> str:
    return "bf16" if "bf16" in cpu_files(bundle) else "fp32"


def _connections(setting: Setting | None) -> int:
    return max(_FEWEST_CLIENTS, 2 * setting.workers * setting.batch if setting else 0)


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
