"""What `ismt check` prints: each set's counts and classes, and every problem with its file."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ismt.data.catalog import all_splits, image_roots, read_checked
from ismt.data.classes import adopt_classes
from ismt.data.copies import CopyFinder, describe
from ismt.data.dataset import Dataset, Problem, Request, by_kind
from ismt.data.formats import is_for_testing
from ismt.data.images import read_image
from ismt.data.verify import image_problem
from ismt.errors import UserError

_DECODERS = 4


class _Split(NamedTuple):
    title: str
    for_testing: bool
    content: Dataset | UserError


def check(paths: list[str], image_root: str = "") -> tuple[str, bool]:
    """The report on every split of every path, and whether the data is fit to train on. All images are decoded."""
    request = Request(roots=image_roots(image_root))
    lines: list[str] = []
    problems: list[Problem] = []
    train: list[Dataset] = []
    tests: list[Dataset] = []
    unlabeled: list[Dataset] = []
    for title, for_testing, content in (split for path in paths for split in _read(path, request)):
        if isinstance(content, UserError):
            own = [Problem("Cannot be read", str(content), fatal=True)]
            lines.append(title)
        else:
            own = content.problems + _content_problems(content)
            lines += [f"{title}: {content.format}", *_counts(content)]
            (unlabeled if not _has_labels(content) else tests if for_testing else train).append(content)
        lines += [*_listed(own), ""]
        problems += own
    if shared := _conflicts(train + tests) + _overlaps(train, tests, unlabeled):
        lines += ["Between the sets", *_listed(shared), ""]
    errors = sum(problem.fatal for problem in problems + shared)
    warnings = len(problems + shared) - errors
    fit = "Fit to train on." if train + tests else "No labels were found, so this is fit only as unlabeled images."
    lines.append(f"{'Not fit to train on.' if errors else fit} Errors: {errors}. Warnings: {warnings}.")
    return "\n".join(lines).encode(errors="backslashreplace").decode(), not errors


def _read(path: str, request: Request) -> Iterator[_Split]:
    try:
        splits = all_splits(path)
    except UserError as error:
        yield _Split(path, False, error)
        return
    for name, reader in splits.items():
        title = f"{path} ({name})" if name else path
        try:
            yield _Split(title, is_for_testing(name or Path(path).name), read_checked(reader, request))
        except UserError as error:
            yield _Split(title, False, error)


def _has_labels(dataset: Dataset) -> bool:
    return bool(dataset.dropped) or any(record.get("annotations") for record in dataset.records)


def _decoded_size(file: str) -> tuple[int, int]:
    return read_image(file, short_side=64)[1]


def _content_problems(dataset: Dataset) -> list[Problem]:
    with ThreadPoolExecutor(_DECODERS) as pool:
        results = pool.map(partial(image_problem, measure=_decoded_size), dataset.records)
        progress = tqdm(results, "Reading images", len(dataset.records), leave=False, disable=None)
        problems = [problem for problem in progress if problem]
    if not _has_labels(dataset):  # It can serve only as an unlabeled set, where bad images are skipped.
        problems = [problem._replace(fatal=False) for problem in problems]
    if len(problems) == len(dataset.records) and not any(problem.fatal for problem in problems):
        problems.append(Problem("Sets with no readable image", dataset.source, fatal=True))
    kind = "Images with no label file, which are background unless also given as unlabeled"
    return problems + [Problem(kind, file) for file in sorted(dataset.unannotated)]


def _counts(dataset: Dataset) -> Iterator[str]:
    boxes = dataset.box_counts() + dataset.dropped
    if not dataset.classes:
        yield f"  {len(dataset.records)} images, 0 boxes: unlabeled"
        return
    dropped = f" ({dataset.dropped.total()} of them dropped)" if dataset.dropped else ""
    classes = f"{len(dataset.classes)} classes ({len(boxes)} used)"
    yield f"  {len(dataset.records)} images, {boxes.total()} boxes{dropped}, {classes}"
    if background := sum(not record["annotations"] for record in dataset.records):
        yield f"  {background} images without boxes, which are background"
    width = max(len("class"), *map(len, dataset.classes))
    yield f"  {'id':>6}  {'class':<{width}}  {'boxes':>7}"
    for index, (number, name) in enumerate(zip(dataset.category_ids, dataset.classes, strict=True)):
        yield f"  {number:>6}  {name:<{width}}  {boxes[index]:>7}"


def _conflicts(labeled: list[Dataset]) -> list[Problem]:
    problems = []
    for dataset in labeled[1:]:
        try:
            adopt_classes(dataset, labeled[0].classes, labeled[0].category_ids, labeled[0].source)
        except UserError as error:
            problems.append(Problem("Classes that do not match", str(error), fatal=True))
    return problems


def _overlaps(train: list[Dataset], tests: list[Dataset], unlabeled: list[Dataset]) -> list[Problem]:
    """Any labeled set may be meant for testing, whatever its name. Two test sets may share images."""
    finder = CopyFinder()

    def shared(dataset: Dataset, others: list[Dataset]) -> Iterable[str]:
        originals = (record["file_name"] for other in others for record in other.records)
        copies = finder.find((record["file_name"] for record in dataset.records), originals)
        return describe(copies)

    problems = []
    for position, dataset in enumerate(train + tests):
        problems += [Problem("Images in two labeled sets", where, True) for where in shared(dataset, train[:position])]
    for dataset in unlabeled:
        kind = "Unlabeled images that are also in a labeled set"
        problems += [Problem(kind, where) for where in shared(dataset, train + tests)]
    return problems


def _listed(problems: list[Problem]) -> Iterator[str]:
    for level, fatal in (("error", True), ("warning", False)):
        for kind, places in by_kind(problem for problem in problems if problem.fatal == fatal).items():
            yield f"  {level}: {kind} ({len(places)})"
            yield from (f"    {place}" for place in places)
