"""`fgvc-eval`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import fgvc
from fgvc._support.command import Cascade, Device, RuntimeName, Variant, application, run


def eval_command(
    bundle: Annotated[Path, Argument(help="The model's folder, as fgvc-export wrote it.")],
    data: Annotated[Path, Option(help="Labelled photos, in any layout that fgvc-train takes.")],
    out: Annotated[
        Path | None, Option(help="The folder for the results.  [default: reports/eval-NAME]")
    ] = None,
    split: Annotated[
        Literal["test", "val", "train"] | None,
        Option(help="The split to score.  [default: the first of these that the data has]"),
    ] = None,
    unknown: Annotated[
        list[Path] | None,
        Option(help='Test "unknown" on this folder of photos from other classes. Can be repeated.'),
    ] = None,
    runtime: RuntimeName = "auto",
    variant: Variant = "auto",
    cascade: Cascade = True,
    device: Device = "auto",
) -> None:
    """Measure a bundle's accuracy on labelled photos, and report its mistakes.

    \b
    Examples:
      fgvc-eval models/dcl --data birds/
      fgvc-eval models/dcl --data labels.csv --variant fp32 --no-cascade
      fgvc-eval models/dcl --data birds/ --unknown flowers/
    """
    from fgvc._support.walking import printable
    from fgvc.bundle import Bundle
    from fgvc_bench.evaluation.predictions import classify_photos, classify_unknown, unseen_photos
    from fgvc_bench.evaluation.report import FILES, publish
    from fgvc_bench.report.files import require_replaceable

    opened = Bundle.open(bundle)
    out = out or Path("reports", f"eval-{opened.name}")
    require_replaceable(out, FILES)
    photos, notes = unseen_photos(opened, data, split)
    with fgvc.load(
        bundle, runtime=runtime, variant=variant, cascade=cascade, device=device
    ) as classifier:
        unknowns = {printable(str(p)): classify_unknown(classifier, p) for p in unknown or ()}
        outcomes = classify_photos(classifier, photos)
        publish(classifier, photos, outcomes, unknowns, notes, out)


def main() -> None:
    run(application(eval_command), extras="eval,cpu")
