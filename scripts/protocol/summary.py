"""The table and the plot of a plan's finished experiments."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from ismt.report.findings import CLASS_MIN_BOXES
from ismt.report.run import Run
from ismt.report.verdict import strongest
from scripts.protocol.plan import Experiment

COLUMNS = ("Data", "Method", "Folds", "Burn-in AP", "Final AP", "Above its twin", "Worst class / twin's")


def finished_rows(experiments: list[Experiment]) -> dict[tuple[str, str], list[Experiment]]:
    """The finished folds of each data and method."""
    rows = defaultdict(list)
    for experiment in experiments:
        if experiment.finished:
            rows[experiment.data, experiment.method].append(experiment)
    return rows


def table(plan: list[Experiment]) -> str:
    """APs are means over a row's folds. A row is compared with its twins once each fold has one."""
    done = [experiment for experiment in plan if experiment.finished]
    lines = [COLUMNS, ("---",) * len(COLUMNS)]
    for (data, method), folds in finished_rows(plan).items():
        runs = [Run(fold.folder.path) for fold in folds]
        twins = [twin for fold in folds if (twin := strongest_twin(fold, done))]
        gain = worst = ""
        if len(twins) == len(runs):
            gain = f"{mean_ap(runs, 'final') - mean_ap(twins, 'final'):+.1f}"
            shares = [share for pair in zip(runs, twins, strict=True) for share in class_shares(*pair)]
            worst = f"{min(shares):.2f}" if shares else ""
        aps = (f"{mean_ap(runs, stage):.1f}" for stage in ("burn_in", "final"))
        lines.append((data, method, ", ".join(str(fold.fold) for fold in folds), *aps, gain, worst))
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{text}\n\n{len(done)} of {len(plan)} runs have finished."


def strongest_twin(experiment: Experiment, done: list[Experiment]) -> Run | None:
    twins = [Run(other.folder.path) for other in done if other.is_twin_of(experiment)]
    return strongest(twins) if twins else None


def mean_ap(runs: list[Run], stage: str) -> float:
    return fmean(run.results[stage]["AP"] for run in runs)


def class_shares(run: Run, twin: Run) -> list[float]:
    """The AP of each class that has enough test boxes, as a share of its AP in the twin."""
    ours, theirs = run.results["final"], twin.results["final"]
    keys = [f"AP-{name}" for name, boxes in run.data["test_boxes"].items() if boxes >= CLASS_MIN_BOXES]
    return [ours[key] / theirs[key] for key in keys if theirs[key]]


def plot(experiments: list[Experiment], path: Path) -> None:
    """AP over the steps: a panel for each data, and a line for each method, averaged over its folds."""
    rows = finished_rows(experiments)
    titles, methods = (list(dict.fromkeys(names)) for names in zip(*rows, strict=True))
    figure = Figure((4 * len(titles), 3.6), dpi=110, layout="constrained")
    panels = dict(zip(titles, figure.subplots(1, len(titles), squeeze=False)[0], strict=True))
    for (data, method), folds in rows.items():
        curves = [Run(fold.folder.path).evaluations for fold in folds]
        start = folds[0].cfg.ISMT.BURN_IN_ITERS
        steps = [step for step in curves[0] if step >= start and all(step in curve for curve in curves)]
        aps = [fmean(curve[step]["AP"] for curve in curves) for step in steps]
        panels[data].plot(steps, aps, "o-", color=f"C{methods.index(method)}", label=method)
    for title, panel in panels.items():
        panel.set(title=title, xlabel="Step, burn-in included", ylabel="AP")
        panel.grid(alpha=0.3)
        panel.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
    figure.savefig(path)
