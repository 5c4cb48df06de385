"""What a run records about its data, in run.json and in its checkpoints."""

import hashlib
import json
from collections import Counter
from typing import Any

import numpy as np

from ismt.data.loader import Records
from ismt.data.splits import Splits

FORMAT_VERSION = 1


def describe(splits: Splits) -> dict[str, Any]:
    test = splits.tests[0].records if splits.tests else []
    labeled_digest, labeled_boxes = summarize(splits.labeled)
    test_digest, test_boxes = summarize(test)
    keys = "\n".join(record["key"] for record in splits.unlabeled)
    return {
        "format_version": FORMAT_VERSION,
        "classes": splits.classes,
        "labeled_images": len(splits.labeled),
        "unlabeled_images": len(splits.unlabeled),
        "test_images": len(test),
        "labeled_boxes": {name: labeled_boxes[i] for i, name in enumerate(splits.classes)},
        "test_boxes": {name: test_boxes[i] for i, name in enumerate(splits.classes)},
        "labeled_boxes_per_image": labeled_boxes.total() / len(splits.labeled),
        "data_digest": {
            "labeled": labeled_digest,
            "unlabeled": hashlib.sha256(keys.encode(errors="surrogateescape")).hexdigest(),
            "test": test_digest,
        },
        "notes": splits.notes,
    }


def summarize(records: Records) -> tuple[str, Counter[int]]:
    """A digest of the images' names and labels, which moving them does not change; and the boxes of each class."""
    digest, counts = hashlib.sha256(), Counter[int]()
    for record in records:
        boxes = record["annotations"]
        digest.update(json.dumps(record["name"]).encode())
        digest.update(np.array([[*box["bbox"], box["category_id"], box["iscrowd"]] for box in boxes], "<f4").tobytes())
        counts.update(box["category_id"] for box in boxes if not box["iscrowd"])
    return digest.hexdigest(), counts
