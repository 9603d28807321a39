"""The reliability diagram, and accuracy against the share of photos answered."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from fgvc_bench.evaluation import metrics
from fgvc_bench.evaluation.predictions import Outcome
from fgvc_bench.report.rendering import OTHERS, OURS, as_svg

_SIZE = 4.8, 4
_MARKED = 0.9, 0.5


def reliability_diagram(bins: Sequence[metrics.Bin]) -> str:
    def draw(axes: Axes) -> None:
        said, right = [b.probability for b in bins], [b.top1.percent for b in bins]
        most = max(b.photos for b in bins)
        axes.plot([0, 100], [0, 100], "--", color=OTHERS)
        axes.vlines(said, [b.top1.low for b in bins], [b.top1.high for b in bins], OTHERS)
        axes.scatter(said, right, [12 + 200 * b.photos / most for b in bins], OURS, zorder=3)
        axes.set(
            xlabel="Predicted probability, %", ylabel="Accuracy, %", xlim=(0, 104), ylim=(0, 104)
        )

    return as_svg(draw, _SIZE)


def coverage_diagram(outcomes: Sequence[Outcome]) -> str:
    def draw(axes: Axes) -> None:
        answered, top1, least = metrics.coverage(outcomes)
        axes.plot(answered, top1, color=OURS)
        for threshold in _MARKED:
            if count := sum(probability >= threshold for probability in least):
                point = answered[count - 1], top1[count - 1]
                axes.plot(*point, "o", color=OURS)
                text = f"{threshold:.0%} or higher"
                axes.annotate(text, point, (-8, -12), textcoords="offset points", ha="right")
        axes.set(
            xlabel="Photos answered, most confident first, %", ylabel="Accuracy, %", xlim=(0, 102)
        )
        axes.grid(alpha=0.3)

    return as_svg(draw, _SIZE)
