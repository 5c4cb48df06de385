"""Writing small datasets for the tests."""

import json
import zlib

import numpy as np
from PIL import Image

from ismt.config import default_config
from ismt.data.splits import load_splits

WIDTH, HEIGHT = 40, 20


def picture(path, size=(WIDTH, HEIGHT), **options):
    """Noise that depends on the path, so that no two files are copies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.RandomState(zlib.crc32(bytes(path))).randint(0, 256, (*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def rotation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())
    return path


def coco_content(names, categories=((1, "cat"), (2, "dog"))):
    """One box an image, of each category in turn."""
    return {
        "images": [{"id": i, "file_name": name, "width": WIDTH, "height": HEIGHT} for i, name in enumerate(names)],
        "annotations": [
            {"id": i, "image_id": i, "category_id": categories[i % len(categories)][0], "bbox": [2, 3, 10, 12]}
            for i in range(len(names))
        ],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }


def coco(path, count=2, categories=((1, "cat"), (2, "dog")), edit=None):
    """A COCO file, with its images in a folder of the same name."""
    names = [f"{path.stem}/{i}.png" for i in range(count)]
    for name in names:
        picture(path.parent / name)
    content = coco_content(names, categories)
    if edit:
        edit(content)
    return text(path, json.dumps(content))


def voc_object(name="cat", box=(3, 4, 12, 15), extra=""):
    corners = "".join(f"<{tag}>{v}</{tag}>" for tag, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>"


def voc_xml(path, *objects, head=f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"):
    return text(path, f"<annotation>{head}{''.join(objects)}</annotation>")


def voc(root, **splits):
    for split, stems in splits.items():
        text(root / f"ImageSets/Main/{split}.txt", "\n".join(stems))
        for stem in stems:
            picture(root / f"JPEGImages/{stem}.jpg")
            voc_xml(root / f"Annotations/{stem}.xml", voc_object(extra="<difficult>1</difficult>"), voc_object("dog"))
    return root


def yolo(images, labels, *stems, rows="1 0.5 0.5 0.5 0.5"):
    for stem in stems:
        picture(images / f"{stem}.jpg")
        text(labels / f"{stem}.txt", rows)


def config(train=(), unlabeled=(), test=(), **settings):
    cfg = default_config()
    for key, entries in (("TRAIN", train), ("UNLABELED", unlabeled), ("TEST", test)):
        cfg.DATASETS[key] = tuple(map(str, entries))
    cfg.DATASETS.update(settings)
    return cfg


def splits(*sets, **settings):
    return load_splits(config(*sets, **settings))


def names(records):
    return [record["name"] for record in records]


def boxes(dataset):
    """Each box as (class name, corners)."""
    return [(dataset.classes[b["category_id"]], b["bbox"]) for r in dataset.records for b in r["annotations"]]
