"""An evaluation in the terminal, as JSON and CSV, and as one page that loads nothing else."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import simplejpeg

from fgvc._support.tables import csv_table
from fgvc.answers import Answer
from fgvc.classifier import Classifier
from fgvc.images import decode
from fgvc.images.framing import Frame
from fgvc_bench.evaluation import diagrams, metrics
from fgvc_bench.evaluation.predictions import Outcome
from fgvc_bench.report.files import write_outputs
from fgvc_bench.report.rendering import render_page
from fgvc_train.data import Photo, PhotoSet
from fgvc_train.data.photos import Skipped

FILES = ("summary.json", "mistakes.csv", "classes.csv", "skipped.csv", "report.html")
_TITLES = {"top1": "Top-1", "top5": "Top-5", "mean_per_class": "Mean per class"}
_THUMBNAIL_SIDE = 240


def publish(
    classifier: Classifier,
    photos: PhotoSet,
    outcomes: Sequence[Outcome],
    unknown: Mapping[str, Sequence[Answer]],
    notes: list[str],
    out: Path,
) -> None:
    overall, classes = metrics.overall(outcomes), metrics.by_class(outcomes)
    headline = (
        f"{classifier.name} ({classifier.manifest.version}): {classifier}. "
        f"Scored on {len(outcomes):,} photos of {len(classes):,} classes."
    )
    if classifier.cascade_threshold is not None:
        sent_on = sum(outcome.stage == "full" for outcome in outcomes) / len(outcomes)
        headline += (
            f" The glance answered {1 - sent_on:.0%} of them, and the full model the rest."
            if classifier.manifest.glances
            else f" {sent_on:.0%} of them were passed on to the full model."
        )
    print(headline, *notes, sep="\n")
    print(*(f"{_TITLES[name]:<15}{accuracy}" for name, accuracy in overall.items()), sep="\n")
    bins, flagged = metrics.reliability(outcomes), metrics.flagged(outcomes)
    hits = metrics.pointing(outcomes)
    unknown_scores = [
        metrics.unknown_score(name, answers, outcomes) for name, answers in unknown.items()
    ]
    remarks = [f"Expected calibration error: {metrics.calibration_error(bins):.3f}."]
    remarks += [f"Known photos that were flagged as unknown: {flagged}."] if flagged else []
    remarks += [
        f"{folder}: {caught} of its {count:,} photos were flagged as unknown. AUROC: {auroc:.3f}."
        for folder, count, caught, auroc in unknown_scores
    ]
    if hits:
        zoom = (
            f", and the heat map's centre for {hits['map_centre']}" if "map_centre" in hits else ""
        )
        remarks.append(
            f"The heat map's peak is inside the bounding box for {hits['peak']} of the photos. "
            f"For comparison, the photo's centre is inside it for {hits['centre']}{zoom}."
        )
    print(*remarks, sep="\n")

    summary = {
        "model": classifier.name,
        "version": classifier.manifest.version,
        "served_as": str(classifier),
        "photos": len(outcomes),
        "notes": notes,
        "calibration_error": metrics.calibration_error(bins),
        "flagged": flagged.model_dump() if flagged else None,
        "unknown": [s._asdict() | {"caught": s.caught.model_dump()} for s in unknown_scores],
        "in_box": {name: accuracy.model_dump() for name, accuracy in hits.items()},
    } | {name: accuracy.model_dump() for name, accuracy in overall.items()}
    files = {"summary.json": json.dumps(summary, indent=1).encode()}
    files["mistakes.csv"] = csv_table(
        ("path", "label", "answer", "probability", "rank_of_label", "stage"),
        (
            (o.photo.path, o.photo.label, o.answer, round(o.probability, 4), o.rank, o.stage)
            for o in metrics.mistakes(outcomes)
        ),
    )
    files["classes.csv"] = csv_table(
        ("label", "photos", "top1", "low", "high", "most_often_taken_for"),
        ((c.label, c.photos, *(round(v, 1) for _, v in c.top1), c.taken_for) for c in classes),
    )
    files["skipped.csv"] = csv_table(Skipped._fields, photos.skipped)

    right = sorted((o for o in outcomes if o.rank == 1), key=lambda outcome: outcome.probability)
    files["report.html"] = render_page(
        __package__,
        name=classifier.name,
        headline=headline,
        notes=notes,
        overall={_TITLES[name]: accuracy for name, accuracy in overall.items()},
        remarks=remarks,
        diagrams=[diagrams.reliability_diagram(bins), diagrams.coverage_diagram(outcomes)],
        confusions=metrics.confusions(outcomes),
        typical={outcome.photo.label: outcome for outcome in right},  # The most confident wins.
        classes=classes,
        thumbnail=partial(_thumbnail, photos),
    )
    write_outputs(out, files)
    print("The ranges in brackets are 95 % confidence intervals.")
    print(f"The mistakes are shown in {out / 'report.html'}, and listed in mistakes.csv.")


def _thumbnail(photos: PhotoSet, photo: Photo) -> str:
    pixels = decode(photos.source(photo), partial(Frame.whole, longest_side=_THUMBNAIL_SIDE)).pixels
    content = simplejpeg.encode_jpeg(pixels, 80, colorsubsampling="420")
    return f"data:image/jpeg;base64,{b64encode(content).decode()}"
