"""Finished runs gathered as the paper's Table 1."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

from ismt.report.recipe import differing_keys
from ismt.report.run import Run, read_runs

Method = list[Run]


def results_table(runs: list[Path]) -> str:
    """Markdown: a row for each method, a column for each labeled percentage, and the final AP over folds."""
    every = read_runs(runs)
    methods = _group([run for run in every if "final" in run.results])
    paragraphs = ["No run has a final result."]
    if methods:
        paragraphs = [_table(methods), "Final AP: mean ± sample standard deviation over folds."]
    if left_out := [run for run in every if "final" not in run.results]:
        paragraphs += ["Not counted:", "\n".join(f"- {_escape(str(run.folder))}: {_why(run)}" for run in left_out)]
    return "\n\n".join(paragraphs)


def _group(runs: list[Run]) -> list[Method]:
    methods: list[Method] = []
    for run in runs:
        for method in methods:
            if not any(differing_keys(run, member) for member in method):
                method.append(run)
                break
        else:
            methods.append([run])
    return methods


def _table(methods: list[Method]) -> str:
    percents = sorted({run.config["DATASETS.LABELED_PERCENT"] for method in methods for run in method})
    rows = [["Method", *(f"{percent:g}%" for percent in percents)]]
    rows += [[_escape(_label(each, methods)), *(_cell(each, percent) for percent in percents)] for each in methods]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _name(method: Method) -> str:
    """Shipped configs carry their percentage in their names, as in ismt_10pct, but a row spans percentages."""
    names = dict.fromkeys(re.sub(r"_[\d.]+pct", "", run.config.get("ISMT.NAME") or "unnamed") for run in method)
    return " / ".join(names) + (" twin" if method[0].is_twin else "")


def _label(method: Method, methods: list[Method]) -> str:
    """The method's name, and the settings that tell it from others of that name."""
    namesakes = [run for other in methods if _name(other) == _name(method) for run in other]
    keys = sorted({key for run in namesakes for key in differing_keys(method[0], run)})
    keys = [key for key in keys if key not in ("MODEL.CATEGORY_IDS", "MODEL.CLASS_NAMES")] or keys  # Long lists.
    settings = ", ".join(f"{key} {method[0].config.get(key)}" for key in keys)
    return f"{_name(method)} ({settings})" if keys else _name(method)


def _cell(method: Method, percent: float) -> str:
    """Repeats of one fold are averaged first, so that they do not narrow the deviation."""
    folds = defaultdict(list)
    for run in method:
        if run.config["DATASETS.LABELED_PERCENT"] == percent:
            folds[run.config["DATASETS.FOLD"]].append(run.results["final"]["AP"])
    if not folds:
        return ""
    values = [fmean(repeats) for repeats in folds.values()]
    num_runs = sum(map(len, folds.values()))
    repeats = f", {num_runs} runs" if num_runs > len(values) else ""
    if len(values) == 1:
        return f"{values[0]:.2f} (1 fold{repeats})"
    return f"{fmean(values):.2f} ± {stdev(values):.2f} ({len(values)} folds{repeats})"


def _why(run: Run) -> str:
    return "no test result" if run.finished else f"unfinished, at step {run.step:,} of {run.total_steps:,}"


def _escape(text: str) -> str:
    """Keep the user's text from acting as Markdown or HTML. An underscore inside a word does neither."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
