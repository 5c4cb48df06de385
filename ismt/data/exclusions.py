"""Images that a run leaves out, each with a problem that says why."""

from collections.abc import Iterable

from ismt.data.copies import CopyFinder
from ismt.data.dataset import Dataset, Problem, Record, files_of
from ismt.errors import UserError


def without_unannotated(
    labeled: list[Record], train: list[Dataset], extra: list[Dataset], problems: list[Problem]
) -> list[Record]:
    """An image with no YOLO label file is background, unless the user also gives it as unlabeled."""
    unannotated = set().union(*(dataset.unannotated for dataset in train))
    offered = unannotated.intersection(file for dataset in extra for file in files_of(dataset.records))
    labeled = leave_out(labeled, offered, "Images with no label file, taken as unlabeled", problems)
    kind = "Images with no label file, taken as background"
    problems.extend(Problem(kind, file) for file in files_of(labeled) if file in unannotated)
    return labeled


def usable_unlabeled(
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
    records = leave_out(list(unique.values()), absent, "Unlabeled images skipped as missing or empty", problems)
    for others, role in ((tested, "test"), (labeled, "labeled")):
        copies = finder.find(files_of(records), files_of(others))
        records = leave_out(records, copies, f"Unlabeled images left out for being in the {role} set", problems)
    return records


def leave_out(records: list[Record], files: Iterable[str], kind: str, problems: list[Problem]) -> list[Record]:
    unwanted = set(files)
    problems.extend(Problem(kind, file) for file in files_of(records) if file in unwanted)
    return [record for record in records if record["file_name"] not in unwanted]
