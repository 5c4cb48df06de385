"""`ismt predict`: from images and folders to COCO JSON and drawn pictures."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch

from ismt.data.dataset import Dataset, Problem, Record, measure, summarize
from ismt.data.images import DRAWN_MARK, list_images
from ismt.data.locate import absolute
from ismt.deploy import pictures
from ismt.deploy.destination import output_folder
from ismt.deploy.inference import Detected, detect_batches, plan_batches, progress_bar
from ismt.deploy.label_files import LabeledImage, write_coco
from ismt.deploy.predictor import Predictor
from ismt.deploy.trained import TrainedModel
from ismt.errors import UserError

logger = logging.getLogger(__name__)

JSON, PICTURES = "predictions.json", "pictures"


def predict(
    run: Path,
    inputs: Sequence[Path],
    output: Path | None = None,
    threshold: float | None = None,
    draw: bool = True,
    device: str = "auto",
    fp32: bool = False,
) -> str:
    """Write the results, and return what to tell the user."""
    predictor = Predictor(run, threshold, device, fp32)
    root, records = find_images(inputs)
    trained = predictor.trained
    folder = output_folder(output, Path("predictions"), (JSON, PICTURES))
    found = _detect(predictor, records)
    info = {
        "description": "Model-labelled: the detections of an ISMT model.",
        "score_threshold": predictor.threshold,
        "image_root": str(root),
    }
    boxes = write_coco(folder / JSON, found.values(), trained.classes, trained.category_ids, info)
    if draw:
        _draw(found, trained, folder / PICTURES)
    skipped = len(records) - len(found)
    reason = trained.threshold_reason if threshold is None else "as asked"
    return (
        f"Used {trained}, with a score threshold of {predictor.threshold:.3g}, {reason}.\n"
        f"Found {boxes} objects in {len(found)} images{f', and skipped {skipped} unreadable' if skipped else ''}.\n"
        f"Wrote {folder / JSON}{f' and {folder / PICTURES}' if draw else ''}."
    )


def find_images(inputs: Sequence[Path]) -> tuple[Path, list[Record]]:
    """The folder that holds all the inputs, and their images, each once, named from there."""
    paths, files = [absolute(path) for path in inputs], []
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no image or folder {path}.")
        images, others = list_images(path) if path.is_dir() else ([path], [])
        files += images
        for sentence in summarize(Problem("Files skipped as not images", str(file)) for file in others):
            logger.warning("%s", sentence)
    if not files:
        raise UserError(f"There are no images in {', '.join(map(str, inputs))}.")
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    dataset = Dataset(str(root), "images")
    for file in dict.fromkeys(files):
        # Known sizes let images of one shape share a batch.
        dataset.add(os.path.relpath(file, root), file, size=measure(file))
    return root, dataset.records


def _detect(predictor: Predictor, records: list[Record]) -> dict[str, LabeledImage]:
    """The readable images by their paths, in the records' order."""
    cfg = predictor.trained.cfg
    with closing(detect_batches(predictor.model, cfg, records, plan_batches(records, cfg.TEST.IMS_PER_BATCH))) as found:
        items = (item for batch in found for item in batch.items())
        results = dict(progress_bar(items, "Detecting", len(records), delay=2))
    images = {}
    for position, record in enumerate(records):
        if isinstance(seen := results[position], Detected):
            image = LabeledImage(record["image_id"], record["name"], *seen.size, seen.per_teacher[0])
            images[record["file_name"]] = image
        else:
            logger.warning("Skipped %s", seen)
    if not images:
        raise UserError("None of the images can be read.")
    return images


def _draw(images: dict[str, LabeledImage], trained: TrainedModel, folder: Path) -> None:
    """A picture has its image's name, with .jpg added if it ends otherwise."""
    folder.mkdir()
    (folder / DRAWN_MARK).touch()
    names = {image.name for image in images.values()}

    def draw_one(file: str) -> None:
        name = images[file].name
        if not name.lower().endswith((".jpg", ".jpeg")):
            name += ".jpg"
            while name in names:
                name += ".jpg"
        pictures.save(pictures.draw(file, images[file].boxes, trained.classes, trained.category_ids), folder / name)

    with ThreadPool(torch.get_num_threads()) as pool:
        list(progress_bar(pool.imap(draw_one, images), "Drawing", len(images), delay=2))
