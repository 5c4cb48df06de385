"""From DATASETS.* to a run's labeled, unlabeled and test images, kept apart from each other."""

import gc
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetFromList

from ismt.data import voc
from ismt.data.builtin import BUILTIN
from ismt.data.classes import adopt_classes
from ismt.data.copies import CopyFinder, describe
from ismt.data.dataset import Dataset, Problem, Record, files_of, has_objects, stop_if_fatal, summarize
from ismt.data.exclusions import leave_out, usable_unlabeled, without_unannotated
from ismt.data.folds import stac_fold
from ismt.data.locate import absolute
from ismt.data.sets import load_sets, own_test_set
from ismt.data.verify import quick_problems
from ismt.errors import UserError


@dataclass(frozen=True)
class TestSet:
    """`name` can name a folder. `category_ids` are the set's own ids for the run's classes."""

    name: str
    records: Sequence[Record]
    category_ids: list[int]
    voc: bool


@dataclass(frozen=True)
class Splits:
    """A run's data. The records are packed, so that forked loader processes share them."""

    classes: list[str]
    # The first labeled set's own id for each class.
    category_ids: list[int]
    labeled: Sequence[Record]
    unlabeled: Sequence[Record]
    # For measuring only. Aligned with `unlabeled`: {"annotations": [...]} where the fold hid labels, else {}.
    hidden: Sequence[Record] | None
    tests: list[TestSet]
    # Sentences for the log.
    notes: list[str]


@contextmanager
def _without_gc() -> Iterator[None]:
    """Records hold no cycles, and searching a million new boxes for some doubles the time to read them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_gc()
def load_splits(cfg: CfgNode) -> Splits:
    """Read and check all the data of a run. Every rank gets the same."""
    settings, finder = cfg.DATASETS, CopyFinder()
    _check_settings(settings)
    train = load_sets(settings, "train")
    first = train[0]
    tests = load_sets(settings, "test")
    extra = load_sets(settings, "unlabeled")
    notes = []
    if held_out := settings.HOLD_OUT > 0 and not tests:
        test, note = own_test_set(first, settings)
        tests, notes = [test], [note]
    for dataset in train[1:] + tests:
        adopt_classes(dataset, first.classes, first.category_ids, first.source)
    problems = [problem for dataset in train + tests + extra for problem in dataset.problems]
    tested = [record for dataset in tests for record in dataset.records]
    labeled, hidden = _fold([record for dataset in train for record in dataset.records], settings)
    unlabeled = hidden + [record for dataset in extra for record in dataset.records]
    labeled = without_unannotated(labeled, train, extra, problems)
    stop_if_fatal([*quick_problems(labeled), *quick_problems(tested)])

    leaked = finder.find(files_of(labeled + hidden), files_of(tested))
    # Copies across a hold-out, or between a benchmark's own sets, are not the user's to put right.
    if not (held_out or {*settings.TRAIN, *settings.TEST} <= BUILTIN.keys()):
        kind = "The labeled and test sets overlap, so AP would mislead. Images in both"
        stop_if_fatal(Problem(kind, where, fatal=True) for where in describe(leaked))
    labeled = leave_out(labeled, leaked, "Labeled images left out as copies of test images", problems)
    unlabeled = usable_unlabeled(unlabeled, labeled, tested, finder, problems)
    _assign_keys(unlabeled, finder)
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        labeled = list(filter(has_objects, labeled))
    if not any(map(has_objects, labeled)):
        raise UserError(_nothing_labeled(settings, len(labeled)))

    secrets = [{"annotations": record.pop("annotations")} if "annotations" in record else {} for record in unlabeled]
    return Splits(
        classes=first.classes,
        category_ids=first.category_ids,
        labeled=_pack(labeled),
        unlabeled=_pack(unlabeled),
        hidden=_pack(secrets) if any(secrets) else None,
        tests=_test_sets(tests, settings),
        notes=notes + summarize(dict.fromkeys(problems)),
    )


@_without_gc()
def load_tests(cfg: CfgNode, classes: Sequence[str], category_ids: Sequence[int]) -> list[TestSet]:
    """The test sets alone, for a model of these classes."""
    settings = cfg.DATASETS
    tests = load_sets(settings, "test")
    if settings.HOLD_OUT > 0 and not tests:
        _check_settings(settings)
        tests = [own_test_set(load_sets(settings, "train", limit=1)[0], settings)[0]]
    for dataset in tests:
        adopt_classes(dataset, classes, category_ids, "the model")
        stop_if_fatal(quick_problems(dataset.records))
    return _test_sets(tests, settings)


def _check_settings(settings: CfgNode) -> None:
    if not settings.TRAIN:
        raise UserError("There is no labeled set. Give one as --labeled or DATASETS.TRAIN.")
    if not 0 < settings.LABELED_PERCENT <= 100:
        raise UserError(f"DATASETS.LABELED_PERCENT must be above 0 and at most 100, not {settings.LABELED_PERCENT}.")
    if not 0 <= settings.FOLD < 2**32:
        raise UserError(f"DATASETS.FOLD must be a small number, 0 or more, not {settings.FOLD}.")
    if not 0 <= settings.HOLD_OUT < 1:
        raise UserError(f"DATASETS.HOLD_OUT is a share, from 0 to below 1, not {settings.HOLD_OUT}.")


def _assign_keys(records: Sequence[Record], finder: CopyFinder) -> None:
    """The memory knows an image by its name and size, which outlast moving, adding and reordering sets.

    Another picture under an old name then inherits no labels. Where two files share both, their contents decide.
    """
    keys = [f"{record['name']}:{finder.size(record['file_name'])}" for record in records]
    counts, seen = Counter(keys), Counter[str]()
    for record, key in zip(records, keys, strict=True):
        if counts[key] > 1:
            key += f":{hashlib.sha256(Path(record['file_name']).read_bytes()).hexdigest()[:12]}"
        seen[key] += 1
        record["key"] = key if seen[key] == 1 else f"{key}#{seen[key]}"


def _fold(records: list[Record], settings: CfgNode) -> tuple[list[Record], list[Record]]:
    chosen = stac_fold(len(records), settings.LABELED_PERCENT, settings.FOLD)
    return [records[i] for i in sorted(chosen)], [record for i, record in enumerate(records) if i not in chosen]


def _nothing_labeled(settings: CfgNode, images: int) -> str:
    return (
        f"The labeled set is empty: {images} images and no box are left of {', '.join(settings.TRAIN)} with "
        f"DATASETS.LABELED_PERCENT {settings.LABELED_PERCENT:g} and HOLD_OUT {settings.HOLD_OUT:g}, "
        "once test images are taken out."
    )


def _test_sets(tests: list[Dataset], settings: CfgNode) -> list[TestSet]:
    names = [absolute(entry).stem for entry in settings.TEST] or ["held_out"] * len(tests)
    if len(set(names)) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    return [
        TestSet(name, _pack(dataset.records), dataset.category_ids, dataset.format == voc.FORMAT)
        for name, dataset in zip(names, tests, strict=True)
    ]


def _pack(records: list[Record]) -> Sequence[Record]:
    return DatasetFromList(records, copy=False, serialize=True) if records else []
