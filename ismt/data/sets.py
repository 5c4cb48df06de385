"""The sets that DATASETS.* name, and the test set of a run that names none."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from ismt.data.catalog import all_splits, image_roots, load_dataset
from ismt.data.dataset import Dataset, files_of, has_objects, stop_if_fatal, summarize
from ismt.data.folds import hold_out
from ismt.data.formats import Role, is_for_validation
from ismt.data.locate import absolute
from ismt.errors import FEW_TEST_IMAGES, UserError


def load_sets(settings: CfgNode, role: Role, limit: int | None = None) -> list[Dataset]:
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


def own_test_set(first: Dataset, settings: CfgNode) -> tuple[Dataset, str]:
    """What to test on where no test set is given, and a sentence on it."""
    if test := _validation_split(first, settings):
        note = f"With no test set, the {len(test.records)} images of the validation split {test.source} are tested on."
    else:
        test = _take_hold_out(first, settings.HOLD_OUT)
        note = f"With no test set, {len(test.records)} labeled images of {test.source} are held out to test on."
    if len(test.records) < FEW_TEST_IMAGES:
        note += f" That is too few to judge by: below about {FEW_TEST_IMAGES} images, AP is only a rough guide."
    return test, note


def _validation_split(first: Dataset, settings: CfgNode) -> Dataset | None:
    """Ultralytics insists on a `val`, so people with none point it at their training images."""
    entry = settings.TRAIN[0]
    if sum(map(is_for_validation, all_splits(entry))) != 1:
        return None
    test = load_dataset(entry, "test", image_roots(settings.IMAGE_ROOT))
    if not test.box_counts() or not set(files_of(test.records)).isdisjoint(files_of(first.records)):
        return None
    stop_if_fatal(test.problems)
    return test


def _take_hold_out(dataset: Dataset, share: float) -> Dataset:
    """Move images out of the first labeled set. Sets added later, perhaps model-labelled, leave the choice alone."""
    names = hold_out([r["name"] for r in dataset.records if r["file_name"] not in dataset.unannotated], share)
    test = replace(dataset, records=[record for record in dataset.records if record["name"] in names])
    if not any(map(has_objects, test.records)):
        raise UserError(
            f"The {len(names)} images held out of {dataset.source} have no box to test on. "
            "Give a test set, or raise DATASETS.HOLD_OUT."
        )
    dataset.records = [record for record in dataset.records if record["name"] not in names]
    return test
