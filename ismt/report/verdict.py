"""What the unlabeled images added. Only a supervised twin can show it: most of the rise after burn-in is training."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ismt.errors import FEW_TEST_IMAGES
from ismt.report.findings import NOISE_AP
from ismt.report.recipe import FREE_IN_A_TWIN, differing_keys
from ismt.report.run import Run, read_runs

COMPARED_BY_DIGEST = ("DATASETS.TEST", "DATASETS.TRAIN")


def verdict(run_dir: Path, others: Sequence[Path] = ()) -> str:
    """The run's gain over its twin, which is in `run_dir`/twin or among `others`, or why no gain can be stated."""
    runs = read_runs([run_dir, *others])
    return judge(runs[0], runs)


def judge(run: Run, runs: Sequence[Run]) -> str:
    if run.is_twin:
        return "This is a supervised twin: it uses no unlabeled images."
    unknown = "What the unlabeled images added is not known"
    if "final" not in run.results:
        return f"{unknown}: the run {'has no test result' if run.finished else 'has not finished'}."
    twins = [(twin, _objection(run, twin)) for twin in runs if twin.is_twin]
    if fair := [twin for twin, objection in twins if not objection]:
        return _gain(run, strongest(fair).results["final"]["AP"])
    if twins:
        twin, objection = max(twins, key=lambda pair: _same_images(run, pair[0], "labeled"))
        return f"{unknown}: the twin in {twin.folder} {objection}."
    return f"{unknown}: that takes a supervised twin. To train one, repeat the command with --resume --twin."


def strongest(twins: Iterable[Run]) -> Run:
    """A gain is measured against the best of a run's fair twins."""
    return max(twins, key=lambda twin: twin.results["final"]["AP"])


def _objection(run: Run, twin: Run) -> str:
    """Why the twin is no fair comparison, or nothing if it is one."""
    if "final" not in twin.results:
        return "has no final result yet"
    for part in ("labeled", "test"):
        if not _same_images(run, twin, part):
            return f"has other {part} images"
    keys = [key for key in differing_keys(run, twin) if key not in FREE_IN_A_TWIN + COMPARED_BY_DIGEST]
    return f"differs in {', '.join(keys)}" if keys else ""


def _same_images(run: Run, twin: Run, part: str) -> bool:
    ours, theirs = (each.data.get("data_digest", {}).get(part) for each in (run, twin))
    return ours is not None and ours == theirs


def _gain(run: Run, twin_ap: float) -> str:
    ap = run.results["final"]["AP"]
    figures = f"{ap:.1f} against the supervised twin's {twin_ap:.1f}"
    if abs(ap - twin_ap) < NOISE_AP:
        return f"The unlabeled images made no clear difference: AP {figures}, and under {NOISE_AP:g} AP is noise."
    text = f"The unlabeled images {'added' if ap > twin_ap else 'cost'} {abs(ap - twin_ap):.1f} AP: {figures}."
    if run.data["test_images"] < FEW_TEST_IMAGES:
        text += f" With so few test images ({run.data['test_images']}), that may be chance."
    return text
