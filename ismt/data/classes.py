"""Matching the classes of several sets by name."""

from collections.abc import Sequence
from itertools import count

from ismt.data.dataset import Dataset
from ismt.errors import UserError


def adopt_classes(dataset: Dataset, classes: Sequence[str], category_ids: Sequence[int], owner: str) -> None:
    """Renumber a set's boxes to `classes`, which are `owner`'s.

    Only a box of an unknown class is a conflict. The set keeps its own category ids. For a class that it lacks,
    it takes the owner's id, or a new one if that means something else here.
    """
    if dataset.classes == list(classes):
        return
    index = {name: position for position, name in enumerate(classes)}
    if unknown := [
        dataset.classes[used] for used in sorted(dataset.box_counts()) if dataset.classes[used] not in index
    ]:
        raise UserError(
            f"The class lists conflict: {dataset.source} has boxes of {_listed(unknown)}, "
            f"but the classes of {owner} are {_listed(classes)}. Sets are matched by class name."
        )
    for record in dataset.records:
        for box in record["annotations"]:
            box["category_id"] = index[dataset.classes[box["category_id"]]]
    own = dict(zip(dataset.classes, dataset.category_ids, strict=True))
    unused = count(max([*dataset.category_ids, *category_ids]) + 1)
    for name, number in zip(classes, category_ids, strict=True):
        if name not in own:
            own[name] = next(unused) if number in dataset.category_ids else number
            dataset.report(f"Classes taken not to occur in {dataset.source}, which does not list them", name)
    dataset.classes, dataset.category_ids = list(classes), [own[name] for name in classes]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
