"""The models that fgvc and its peers serve in a comparison on the CPU, and the photos they get."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import fgvc
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import MAIN_GRAPH
from fgvc.errors import FgvcError
from fgvc_bench.harness.scoring import are_correct
from fgvc_bench.harness.uploads import UPLOADS, enlarged, generated_uploads
from fgvc_bench.models.untrained import Model, export_beside, sending_on, untrained_run
from fgvc_export.exporting import Formats, weights_hash
from fgvc_train.data import Photo
from fgvc_train.run import Run


class Exported(NamedTuple):
    run: Run
    bundle: Bundle

    @classmethod
    def open(cls, run: Path, bundle: Path) -> "Exported":
        opened = cls(Run.open(run), Bundle.open(bundle))
        if opened.bundle.manifest.weights_sha256 != weights_hash(opened.run):
            raise FgvcError(f"{bundle} was not exported from {run}.")
        return opened

    @classmethod
    def untrained(cls, folder: Path, model: Model, formats: Formats) -> "Exported":
        run = untrained_run(folder, "dcl", model)
        return cls(run, export_beside(run, formats))


@dataclass(frozen=True, eq=False)
class Uploads:
    name: str
    bodies: Sequence[bytes]
    labels: Sequence[str] = ()
    exact: NDArray[np.bool_] | None = None  # which of them the FP32 graph gets right
    # How many of the servers, from the first on, are sent them. By default, all are.
    servers: int | None = None


class Contest(NamedTuple):
    ours: Exported
    theirs: Exported  # The same, unless ours zooms.
    precisions: Sequence[str]  # float, int8 or both
    uploads: Sequence[Uploads]


def cpu_files(bundle: Bundle) -> dict[str, Path]:
    """The full model's, by variant."""
    variants = bundle.manifest.graphs[MAIN_GRAPH].variants
    return {v.name: bundle.folder / v.file for v in variants if "tensorrt" not in v.runtimes}


def untrained_contest(
    ours: Exported, theirs: Exported, precision: str | None, sent_on: float
) -> Contest:
    bodies = generated_uploads()
    ours = ours._replace(bundle=sending_on(ours.bundle, sent_on, bodies))
    precisions = _precisions(ours, theirs, precision)
    return Contest(ours, theirs, precisions, [Uploads("", bodies), _large(bodies)])


def trained_contest(ours: Exported, theirs: Exported | None, precision: str | None) -> Contest:
    """On the run's own unseen photos."""
    photos = ours.run.photos()
    unseen = photos.split("test") or photos.split("val")
    if not unseen:
        raise FgvcError(f"The run in {ours.run.folder} has no photos. Use one from fgvc-train.")
    _require_fitting_peer(ours.run, theirs and theirs.run, unseen)
    precisions = _precisions(ours, theirs or ours, precision)
    # Shuffled, since how many photos go on to the full model differs between classes.
    unseen = [unseen[i] for i in np.random.default_rng(0).permutation(len(unseen))]
    bodies = [(photos.root / photo.path).read_bytes() for photo in unseen]
    labels, exact = [photo.label for photo in unseen], None
    if not theirs:
        with fgvc.load(ours.bundle.folder, variant="fp32", cascade=False) as classifier:
            exact = are_correct(classifier.classify(bodies), labels)
    uploads = [Uploads("", bodies, labels, exact), _large(bodies, labels)]
    return Contest(ours, theirs or ours, precisions, uploads)


def _large(bodies: Sequence[bytes], labels: Sequence[str] = ()) -> Uploads:
    """The same content, on which a first stage's share depends. They take about 3 MB each."""
    return Uploads("enlarged to 12 MP", enlarged(bodies[:UPLOADS]), labels[:UPLOADS], servers=2)


def _require_fitting_peer(ours: Run, theirs: Run | None, unseen: Sequence[Photo]) -> None:
    if not ours.config.glances:
        if theirs:
            raise FgvcError(
                f"The run in {ours.folder} does not zoom, so the peer serves that same model. "
                "Leave out --peer-run and --peer-bundle."
            )
        return
    remedy = (
        "Train and export one on the same photos:\n"
        f"  fgvc-train --method {ours.config.method} --data DIR --resize crop "
        f"--seed {ours.config.seed} --out runs/crop\n"
        "  fgvc-export --run runs/crop --int8 --out models/crop\n"
        "Then repeat this command with --peer-run runs/crop --peer-bundle models/crop."
    )
    if not theirs:
        cause = f"The run in {ours.folder} zooms, which the peer cannot."
    elif (resize := theirs.config.preprocessing.resize) != "crop":
        cause = f"The run in {theirs.folder} was trained with --resize {resize}."
    elif theirs.config.labels != ours.config.labels:
        cause = f"The run in {theirs.folder} has other classes."
    elif theirs.photos().trained_on() & {photo.digest for photo in unseen}:
        cause = f"The run in {theirs.folder} was trained on photos that it would be scored on."
    else:
        return
    raise FgvcError(f"{cause} The peer needs a model that sees the central crop. {remedy}")


def _precisions(ours: Exported, theirs: Exported, asked: str | None) -> list[str]:
    precisions = [asked] if asked else ["float", *["int8"] * ("int8" in cpu_files(ours.bundle))]
    for run, bundle in (ours, theirs) if "int8" in precisions else ():
        if "int8" not in cpu_files(bundle):
            words = ["fgvc-export", "--run", run.folder, "--int8", "--out", bundle.folder]
            raise FgvcError(
                f"{bundle.folder} has no INT8 variant. Pass --precision float, or add one with: "
                + shlex.join(map(str, words))
            )
    return precisions
