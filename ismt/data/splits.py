"""From DATASETS.* to a run's labeled, unlabeled and test images, kept apart from each other."""

import filecmp
import gc
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetFromList

from ismt.data import voc
from ismt.data.builtin import BUILTIN
from ismt.data.catalog import all_splits, image_roots, load_dataset
from ismt.data.classes import adopt_classes
from ismt.data.copies import CopyFinder, describe
from ismt.data.dataset import Dataset, Problem, Record, stop_if_fatal, summarize
from ismt.data.folds import hold_out, stac_fold
from ismt.data.formats import Role, is_for_validation
from ismt.data.locate import absolute
from ismt.data.verify import quick_problems
from ismt.errors import UserError

# With fewer test images than this, AP moves by many points from one choice of them to another.
_FEW_TEST_IMAGES = 50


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
    train = _load(settings, "train")
    first = train[0]
    tests = _load(settings, "test")
    extra = _load(settings, "unlabeled")
    notes = []
    if held_out := settings.HOLD_OUT > 0 and not tests:
        test, note = _own_test_set(first, settings)
        tests, notes = [test], [note]
    for dataset in train[1:] + tests:
        adopt_classes(dataset, first.classes, first.category_ids, first.source)
    problems = [problem for dataset in train + tests + extra for problem in dataset.problems]
    tested = [record for dataset in tests for record in dataset.records]
    labeled, hidden = _fold([record for dataset in train for record in dataset.records], settings)
    unlabeled = hidden + [record for dataset in extra for record in dataset.records]
    labeled = _without_unannotated(labeled, train, extra, problems)
    stop_if_fatal([*quick_problems(labeled), *quick_problems(tested)])

    leaked = finder.find(_files(labeled + hidden), _files(tested))
    # Copies across a hold-out, or between a benchmark's own sets, are not the user's to put right.
    if not (held_out or {*settings.TRAIN, *settings.TEST} <= BUILTIN.keys()):
        kind = "The labeled and test sets overlap, so AP would mislead. Images in both"
        stop_if_fatal(Problem(kind, where, fatal=True) for where in describe(leaked))
    labeled = _leave_out(labeled, leaked, "Labeled images left out as copies of test images", problems)
    unlabeled = _usable_unlabeled(unlabeled, labeled, tested, finder, problems)
    _assign_keys(unlabeled, finder)
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        labeled = list(filter(_has_objects, labeled))
    if not any(map(_has_objects, labeled)):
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
    tests = _load(settings, "test")
    if settings.HOLD_OUT > 0 and not tests:
        _check_settings(settings)
        tests = [_own_test_set(_load(settings, "train", limit=1)[0], settings)[0]]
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


def _load(settings: CfgNode, role: Role, limit: int | None = None) -> list[Dataset]:
    datasets = []
    for position, entry in enumerate(settings[role.upper()][:limit]):
        roots = image_roots(settings.IMAGE_ROOT)
        if role == "train" and position:  # Corrected pseudo labels leave their images among the unlabeled ones.
            roots += tuple(filter(Path.is_dir, map(absolute, settings.UNLABELED)))
        dataset = load_dataset(entry, role, roots)
        stop_if_fatal(dataset.problems)
        if role == "train" and position:
            _refuse_namesakes(dataset, roots, settings.IMAGE_ROOT)
        if role == "unlabeled" and not dataset.records:
            dataset.report("Unlabeled sets with no image", entry)
        if role != "unlabeled" and not any(record.get("annotations") for record in dataset.records):
            _refuse_or_accept_background(dataset, entry, role, position)
        datasets.append(dataset)
    return datasets


def _refuse_namesakes(dataset: Dataset, roots: Sequence[Path], image_root: str) -> None:
    """Labels found beside some images may be for other images of the same names, in an unlabeled folder."""
    pairs = [(Path(record["file_name"]), record["name"]) for record in dataset.records[:200]]
    if not pairs or (image_root and pairs[0][0].is_relative_to(absolute(image_root))):
        return
    for root in roots:
        both = all(file.is_file() and (root / name).is_file() for file, name in pairs)
        if both and not all(filecmp.cmp(file, root / name) for file, name in pairs):
            here = pairs[0][0].parent
            raise UserError(
                f"{dataset.source} could label the images in {here} or those of the same names in {root}. "
                f"For the first, add --image-root {here}. For the second, move the labels to another folder."
            )


def _refuse_or_accept_background(dataset: Dataset, entry: str, role: Role, position: int) -> None:
    """Only a further labeled set may be all background, and only if its labels say so."""
    annotated = [r for r in dataset.records if "annotations" in r and r["file_name"] not in dataset.unannotated]
    if not (role == "train" and position and annotated):
        raise UserError(
            f"The {'labeled' if role == 'train' else role} set {entry} is empty: read as {dataset.format}, it has "
            f"{len(dataset.records)} images and no box. Labels must be COCO JSON, Pascal VOC XML or YOLO."
            + "".join(f"\n{sentence}" for sentence in summarize(dataset.problems))
        )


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


def _own_test_set(first: Dataset, settings: CfgNode) -> tuple[Dataset, str]:
    """What to test on where no test set is given, and a sentence on it."""
    if test := _validation_split(first, settings):
        note = f"With no test set, the {len(test.records)} images of the validation split {test.source} are tested on."
    else:
        test = _take_hold_out(first, settings.HOLD_OUT)
        note = f"With no test set, {len(test.records)} labeled images of {test.source} are held out to test on."
    if len(test.records) < _FEW_TEST_IMAGES:
        note += f" That is too few to judge by: below about {_FEW_TEST_IMAGES} images, AP is only a rough guide."
    return test, note


def _validation_split(first: Dataset, settings: CfgNode) -> Dataset | None:
    """Ultralytics insists on a `val`, so people with none point it at their training images."""
    entry = settings.TRAIN[0]
    if sum(map(is_for_validation, all_splits(entry))) != 1:
        return None
    test = load_dataset(entry, "test", image_roots(settings.IMAGE_ROOT))
    if not test.box_counts() or not set(_files(test.records)).isdisjoint(_files(first.records)):
        return None
    stop_if_fatal(test.problems)
    return test


def _take_hold_out(dataset: Dataset, share: float) -> Dataset:
    """Move images out of the first labeled set. Sets added later, perhaps model-labelled, leave the choice alone."""
    names = hold_out([r["name"] for r in dataset.records if r["file_name"] not in dataset.unannotated], share)
    test = replace(dataset, records=[record for record in dataset.records if record["name"] in names])
    if not any(map(_has_objects, test.records)):
        raise UserError(
            f"The {len(names)} images held out of {dataset.source} have no box to test on. "
            "Give a test set, or raise DATASETS.HOLD_OUT."
        )
    dataset.records = [record for record in dataset.records if record["name"] not in names]
    return test


def _fold(records: list[Record], settings: CfgNode) -> tuple[list[Record], list[Record]]:
    chosen = stac_fold(len(records), settings.LABELED_PERCENT, settings.FOLD)
    return [records[i] for i in sorted(chosen)], [record for i, record in enumerate(records) if i not in chosen]


def _without_unannotated(
    labeled: list[Record], train: list[Dataset], extra: list[Dataset], problems: list[Problem]
) -> list[Record]:
    """An image with no YOLO label file is background, unless the user also gives it as unlabeled."""
    unannotated = set().union(*(dataset.unannotated for dataset in train))
    offered = unannotated.intersection(file for dataset in extra for file in _files(dataset.records))
    labeled = _leave_out(labeled, offered, "Images with no label file, taken as unlabeled", problems)
    kind = "Images with no label file, taken as background"
    problems.extend(Problem(kind, file) for file in _files(labeled) if file in unannotated)
    return labeled


def _usable_unlabeled(
    records: list[Record], labeled: list[Record], tested: list[Record], finder: CopyFinder, problems: list[Problem]
) -> list[Record]:
    unique: dict[str, Record] = {}
    for record in records:
        if unique.setdefault(record["file_name"], record) is not record:
            problems.append(Problem("Unlabeled images given twice and used once", record["file_name"]))
    absent = {file for file in unique if not finder.size(file)}
    if absent and len(absent) == len(unique):
        raise UserError(
            f"All {len(absent)} unlabeled images are missing or empty, such as {next(iter(unique))}. "
            "If they are elsewhere, give their folder as --image-root or DATASETS.IMAGE_ROOT."
        )
    records = _leave_out(list(unique.values()), absent, "Unlabeled images skipped as missing or empty", problems)
    for others, role in ((tested, "test"), (labeled, "labeled")):
        copies = finder.find(_files(records), _files(others))
        records = _leave_out(records, copies, f"Unlabeled images left out for being in the {role} set", problems)
    return records


def _leave_out(records: list[Record], files: Iterable[str], kind: str, problems: list[Problem]) -> list[Record]:
    unwanted = set(files)
    problems.extend(Problem(kind, file) for file in _files(records) if file in unwanted)
    return [record for record in records if record["file_name"] not in unwanted]


def _files(records: Iterable[Record]) -> list[str]:
    return [record["file_name"] for record in records]


def _has_objects(record: Record) -> bool:
    return any(not box["iscrowd"] for box in record["annotations"])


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
