"""`ismt labels`: a run's pseudo labels, as a dataset to correct in a labelling tool and train on."""

import logging
import os
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from ismt.data.dataset import stable_number
from ismt.deploy.label_files import YOLO_NOTICE, LabeledImage, write_coco, write_yolo
from ismt.errors import DamagedFile, UserError
from ismt.pseudo_labels.curator import selected_labels
from ismt.pseudo_labels.memory import Memory
from ismt.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def export_labels(run: Path, output: Path, *, yolo: bool = False, overwrite: bool = False) -> str:
    """Write the labels, and return what to tell the user."""
    _check_output(output, yolo, overwrite)
    step, memory = _latest_snapshot(RunFolder(run))
    with closing(memory):
        notice = f"Model-labelled: the pseudo labels of an ISMT run at step {step}. Check them before use."
        if memory.fact("filled_for") is None:
            logger.warning("The run was still filling its memory, so some unlabeled images are missing.")
            notice += " Some of the run's unlabeled images had not been labelled yet."
        root = _naming_root(memory, yolo)
        with closing(DiskSet()) as ids:
            images = _images(memory, root, ids)
            output.parent.mkdir(parents=True, exist_ok=True)
            if yolo:
                boxes = write_yolo(output, images, memory.fact("classes"), notice)
            else:
                info = {"description": notice}
                boxes = write_coco(output, images, memory.fact("classes"), memory.fact("category_ids"), info)
        lines = [f"Wrote {boxes} model-labelled boxes on {len(memory)} images, from step {step}, to {output}."]
    if not boxes:
        lines.append("No box passed the run's thresholds: it needs more steps, or lower thresholds. See its report.")
        return "\n".join(lines)
    flags = ["--labeled", str(output), *(["--image-root", root] if root else [])]
    if root:
        lines.append(f"The images' own names repeat or lead out of their folder, so they are named from {root}.")
    lines.append("Correct them, and remove the images that you skip: whatever has no box is taught as background.")
    lines.append(f"Then train again, with --weights set to this run's model, and with: {shlex.join(flags)}")
    return "\n".join(lines)


def _check_output(output: Path, yolo: bool, overwrite: bool) -> None:
    if not yolo and (output.suffix.lower() != ".json" or output.is_dir()):
        raise UserError(f"COCO labels go into a .json file, which {output} is not. For a folder, add --format yolo.")
    if yolo and (output.suffix.lower() == ".json" or output.is_file()):
        raise UserError(f"YOLO labels go into a folder, which {output} is not.")
    taken = [path for path in ([output / "labels", output / "data.yaml"] if yolo else [output]) if path.exists()]
    if taken and yolo and not (output / YOLO_NOTICE).exists():
        raise UserError(f"{taken[0]} belongs to a dataset that `ismt labels` did not write. Choose another --output.")
    if taken and not overwrite:
        raise UserError(f"{taken[0]} exists, and may hold corrections. Choose another --output, or add --overwrite.")


def _latest_snapshot(folder: RunFolder) -> tuple[int, Memory]:
    if not (steps := folder.steps()):
        raise UserError(f"{folder.path} is not the folder of a run that has saved a checkpoint.")
    damaged = False
    for step in steps:
        if folder.memory(step).exists():
            try:
                memory = Memory.open(folder.memory(step))
            except DamagedFile as error:
                logger.warning("%s Trying the snapshot before it.", error)
                damaged = True
                continue
            if len(memory):
                return step, memory
            memory.close()
    if damaged:
        raise UserError(f"{folder.path} holds no sound snapshot of its pseudo labels.")
    raise UserError(f"{folder.path} holds no pseudo labels. A run on unlabeled images saves them after its burn-in.")


def _naming_root(memory: Memory, yolo: bool) -> str | None:
    """None if the images can keep their own names; else the folder that holds them all, to name them from."""
    with closing(DiskSet()) as names:
        # A YOLO label file's path is made of its image's name, and must stay inside the output folder.
        if all(names.add(entry.name) and not (yolo and _leads_out(entry.name)) for entry in memory):
            return None
    root = ""
    for entry in memory:
        folder = entry.path.rpartition("/")[0] or "/"
        root = os.path.commonpath([root or folder, folder])
    return root


def _leads_out(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/")


def _images(memory: Memory, root: str | None, ids: "DiskSet") -> Iterator[LabeledImage]:
    """An image keeps its own id if that is a number, as tools require, and no earlier image has it."""
    for entry, boxes in selected_labels(memory):
        number = entry.image_id
        while isinstance(number, str) or not ids.add(str(number)):
            number = stable_number(f"{entry.key} {number}")
        name = os.path.relpath(entry.path, root) if root else entry.name
        yield LabeledImage(number, name, entry.height, entry.width, boxes)


class DiskSet:
    """A set of strings in a temporary file, so that RAM does not grow with it."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE items (item TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, item: str) -> bool:
        """Add an item, and return whether it is new."""
        return self._db.execute("INSERT OR IGNORE INTO items VALUES (?)", (item,)).rowcount == 1

    def close(self) -> None:
        self._db.close()
