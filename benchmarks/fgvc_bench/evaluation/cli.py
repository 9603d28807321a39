"""`fgvc-eval`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import fgvc
from fgvc.command import application, run


def eval_command(
    bundle: Annotated[Path, Argument(help="A folder that fgvc-export wrote.")],
    data: Annotated[Path, Option(help="Labelled photos, in any layout that fgvc-train takes.")],
    out: Annotated[
        Path | None, Option(help="The folder for the results.  [default: reports/eval-NAME]")
    ] = None,
    split: Annotated[
        Literal["test", "val", "train"] | None,
        Option(help="Which photos.  [default: the first of these that there is]"),
    ] = None,
    runtime: Annotated[str, Option(help="As for fgvc-serve.")] = "auto",
    variant: Annotated[str, Option(help="As for fgvc-serve.")] = "auto",
    cascade: Annotated[bool, Option(help="As for fgvc-serve.")] = True,
    device: Annotated[str, Option(help="As for fgvc-serve.")] = "auto",
) -> None:
    """Score a bundle as it is served, and show its mistakes.

    \b
    Examples:
      fgvc-eval models/dcl --data birds/
      fgvc-eval models/dcl --data labels.csv --variant fp32 --no-cascade
    """
    from fgvc.bundle import Bundle
    from fgvc_bench.evaluation.outcomes import classify_photos, unseen_photos
    from fgvc_bench.evaluation.results import publish

    opened = Bundle.open(bundle)
    photos, notes = unseen_photos(opened, data, split)
    with fgvc.load(
        bundle, runtime=runtime, variant=variant, cascade=cascade, device=device
    ) as classifier:
        outcomes = classify_photos(classifier, photos)
        publish(classifier, photos, outcomes, notes, out or Path("reports", f"eval-{opened.name}"))


def main() -> None:
    run(application(eval_command), extras="bench,cpu")
