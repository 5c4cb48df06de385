"""The page's line charts: one quantity each, with a line for each run. The template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ismt.report.run import Run, Series

MAX_POINTS = 150


@dataclass
class Chart:
    title: str
    caption: str
    lines: list[Series]  # One for each run, empty where it lacks the quantity.
    levels: dict[str, float] = field(default_factory=dict)  # Labelled horizontal lines.

    @property
    def ticks(self) -> list[float]:
        top = max([*(value for line in self.lines for _, value in line), *self.levels.values()])
        return round_ticks(top)


def round_ticks(top: float) -> list[float]:
    """At most six round values, from zero to `top` or just past it."""
    top = top if top > 1e-9 else 1
    power = 10 ** math.floor(math.log10(top / 5))
    spacing = next(factor * power for factor in (1, 2, 5, 10, 20) if 5 * factor * power >= top)
    return [index * spacing for index in range(math.ceil(top / spacing - 1e-9) + 1)]


def chart_groups(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    """The charts that have anything to show, by their place on the page."""
    loss_keys = {key for run in runs for key in set().union(*run.log.values()) if key.startswith("loss_")}
    groups = {
        "accuracy": _accuracy_charts(runs),
        "pseudo_labels": _pseudo_label_charts(runs),
        "training": [
            Chart("Total loss", "After burn-in it includes the weighted unlabeled loss.", _logged(runs, "total_loss")),
            Chart("Learning rate", "", _logged(runs, "lr")),
            Chart("Seconds a step", "Data loading included.", _logged(runs, "time")),
        ],
        "losses": [Chart(key, "", _logged(runs, key)) for key in sorted(loss_keys)],
    }
    return {place: [chart for chart in charts if any(chart.lines)] for place, charts in groups.items()}


def _accuracy_charts(runs: Sequence[Run]) -> list[Chart]:
    captions = {
        "AP": "COCO-style, averaged over IoU 0.5 to 0.95.",
        "AP50": "COCO-style, at IoU 0.5.",
        "AP75": "COCO-style, at IoU 0.75.",
        "VOC07-11pt-AP50": "Pascal VOC 2007's 11-point measure.",
    }
    return [
        Chart(key, text, [[(step, each[key]) for step, each in run.evaluations.items() if key in each] for run in runs])
        for key, text in captions.items()
    ]


def _pseudo_label_charts(runs: Sequence[Run]) -> list[Chart]:
    def lines(key: str) -> list[Series]:
        return [[] if run.is_twin else _thin(run.series(key)) for run in runs]

    labeled = _level("labeled images", [run.data.get("labeled_boxes_per_image") for run in runs])
    threshold = _level("threshold", [run.config["ISMT.SCORE_THRESHOLD"] for run in runs if not run.is_twin])
    return [
        Chart(
            "Pseudo boxes per image", "The boxes that students learn from.", lines("pseudo_boxes_per_image"), labeled
        ),
        Chart("Top score", "The teachers' most confident box.", lines("pseudo/top_score"), threshold),
        Chart("Agreement of the heads", "The share of boxes that both teachers find.", lines("pseudo/agreement")),
        Chart("Precision", "The share of pseudo boxes that are right.", lines("pseudo/precision")),
        Chart("Recall", "The share of hidden labels that are found.", lines("pseudo/recall")),
    ]


def _level(label: str, values: list[float | None]) -> dict[str, float]:
    """A reference line, if all the runs share its value."""
    return {label: values[0]} if len(set(values)) == 1 and values[0] is not None else {}


def _logged(runs: Sequence[Run], key: str) -> list[Series]:
    return [_thin(run.series(key)) for run in runs]


def _thin(series: Series) -> Series:
    """Average neighbouring points, so that a long run's page is as light as a short one's."""
    if len(series) <= MAX_POINTS:
        return series
    return [tuple(part.mean(axis=0).tolist()) for part in np.array_split(np.array(series), MAX_POINTS)]
