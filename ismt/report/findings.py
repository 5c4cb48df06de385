"""What is going wrong in a run, and why, in sentences."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ismt.errors import FEW_TEST_IMAGES
from ismt.report.run import Run

NOISE_AP = 1.0
# Pseudo boxes per image, as multiples of the labeled images' boxes per image.
DRY_RATE, LOW_RATE, HIGH_RATE = 0.1, 0.5, 1.5
LOW_RECALL, LOW_PRECISION = 0.3, 0.5
# A class with fewer test boxes, or a lower AP after burn-in, can lose half its AP by chance.
CLASS_MIN_BOXES, CLASS_MIN_AP = 20, 5.0


class Finding(NamedTuple):
    kind: str  # Stays the same while the figures in the text move.
    text: str


def findings(run_dir: Path) -> list[Finding]:
    """What the files of a run, finished or not, show to be going wrong."""
    return diagnose(Run(run_dir))


def diagnose(run: Run) -> list[Finding]:
    return [*_dried_up(run), *_below_burn_in(run), *_collapsed_classes(run), *_too_few_test_images(run)]


def _dried_up(run: Run) -> Iterator[Finding]:
    rate = _box_rate(run)
    if rate is None or rate >= DRY_RATE:
        return
    key = max(("ISMT.SCORE_THRESHOLD", "ISMT.EMPTY_BELOW"), key=lambda key: run.config.get(key, 0))
    threshold, top_score = run.config[key], run.recent("pseudo/top_score")
    text = f"The pseudo labels have dried up: {_box_counts(run)}."
    if top_score is not None:
        text += f" The teachers' top score is {top_score:.2f}, against a threshold of {threshold:g}."
    yield Finding(
        "dried_up",
        f"{text} Lower {key} or raise ISMT.BURN_IN_ITERS, unless the unlabeled images hold few objects.",
    )


def _below_burn_in(run: Run) -> Iterator[Finding]:
    if "burn_in" not in run.results:
        return
    before, now = run.results["burn_in"]["AP"], run.latest["AP"]
    if before - now >= NOISE_AP:
        yield Finding(
            "below_burn_in",
            f"AP has fallen from {before:.1f} after burn-in to {now:.1f}. {_likely_cause(run)} "
            "The best model so far is kept as model_best.pth.",
        )


def _likely_cause(run: Run) -> str:
    """Measured quality where hidden labels give it, else the number of pseudo boxes."""
    if run.is_twin:
        return "This run uses no pseudo labels, so it is probably overfitting its labeled images."
    recall, precision, rate = run.recent("pseudo/recall"), run.recent("pseudo/precision"), _box_rate(run)
    # A box rate raises the thresholds above ISMT.SCORE_THRESHOLD, and lowering that alone may then change nothing.
    remedy = "lower ISMT.SCORE_THRESHOLD" + (" and ISMT.EMPTY_BELOW" if run.config.get("ISMT.EMPTY_BELOW") else "")
    remedy += ", and raise ISMT.BOX_RATE" if run.config.get("ISMT.BOX_RATE") else ""
    too_few = f"so missed objects are probably being taught as background: {remedy}."
    too_many = "so false boxes are probably being taught as objects: raise ISMT.SCORE_THRESHOLD."
    missing, wrong = recall is not None and recall < LOW_RECALL, precision is not None and precision < LOW_PRECISION
    if missing and wrong:
        return (
            f"Only {precision:.0%} of the pseudo boxes are right, and they find only {recall:.0%} of the objects. "
            "No threshold mends both, as the teachers are too weak or have drifted: "
            "label more images, or lower ISMT.UNLABELED_WEIGHT."
        )
    if missing:
        return f"The pseudo labels find only {recall:.0%} of the objects, {too_few}"
    if wrong:
        return f"Only {precision:.0%} of the pseudo boxes are right, {too_many}"
    if rate is not None and not LOW_RATE <= rate <= HIGH_RATE:
        return f"There are {_box_counts(run)}, {too_few if rate < LOW_RATE else too_many}"
    return (
        "The pseudo labels' figures show no cause. "
        "Check that the unlabeled images resemble the test images, or lower ISMT.UNLABELED_WEIGHT."
    )


def _collapsed_classes(run: Run) -> Iterator[Finding]:
    for name, boxes in run.data.get("test_boxes", {}).items():
        before, now = run.results.get("burn_in", {}).get(f"AP-{name}", 0), run.latest.get(f"AP-{name}")
        if boxes < CLASS_MIN_BOXES or before < CLASS_MIN_AP or now is None or now > before / 2:
            continue
        text = f'The class "{name}" is collapsing: its AP has fallen from {before:.1f} after burn-in to {now:.1f}.'
        quality = {measure: run.recent(f"pseudo/{measure}-{name}") for measure in ("recall", "precision")}
        if known := [f"{value:.0%} {measure}" for measure, value in quality.items() if value is not None]:
            text += f" Its pseudo labels have {' and '.join(known)}."
        yield Finding(f"class_collapsed:{name}", text)


def _too_few_test_images(run: Run) -> Iterator[Finding]:
    count = run.data.get("test_images")
    if count == 0:
        yield Finding("no_test_images", "There are no test images, so nothing shows how good the model is.")
    elif count is not None and count < FEW_TEST_IMAGES:
        yield Finding(
            "few_test_images",
            f"There are too few test images to judge by ({count}): chance alone can move AP by several points. "
            f"Use {FEW_TEST_IMAGES} or more.",
        )


def _box_rate(run: Run) -> float | None:
    """Pseudo boxes per unlabeled image, as a multiple of true boxes per labeled image."""
    pseudo, labeled = run.recent("pseudo_boxes_per_image"), run.data.get("labeled_boxes_per_image")
    return None if run.is_twin or pseudo is None or not labeled else pseudo / labeled


def _box_counts(run: Run) -> str:
    pseudo, labeled = run.recent("pseudo_boxes_per_image"), run.data["labeled_boxes_per_image"]
    return f"{pseudo:.2f} pseudo boxes per image, where labeled images have {labeled:.2f} boxes"
