"""Every shipped config starts, and each ablation changes what it names and nothing else."""

import pytest

from ismt.config_files import SHIPPED, flatten, load_config
from tests.training import TINY, draw, labels, pairs, results, train, write_coco

NAMES = sorted(str(path.relative_to(SHIPPED)) for path in SHIPPED.rglob("*.yaml") if path.parent.name != "base")
PLAIN = {"ISMT.HEADS": ["FCROIHeads"], "ISMT.DROPBLOCK_RATE": 0.0, "ISMT.EMA_DECAY": 0.0}
STAC = PLAIN | {"ISMT.FUSION": "fixed", "INPUT.UNLABELED_COLOR": "strong"}
SUPERVISED = PLAIN | {"ISMT.SUPERVISED_TWIN": True, "INPUT.UNLABELED_COLOR": "none"}
ABLATIONS = {
    "without_ist": {"ISMT.HEADS": ["FCROIHeads"]},
    "without_mt": {"ISMT.EMA_DECAY": 0.0},
    "without_plf": {"ISMT.FUSION": "latest"},
    "without_dropblock": {"ISMT.DROPBLOCK_RATE": 0.0},
    "one_head": {"ISMT.HEADS": ["FCROIHeads"]},
    "three_heads": {"ISMT.HEADS": ["FCROIHeads", "ConvROIHeads", "ResidualROIHeads"]},
}
VARIANTS = [
    *((f"coco/{name}_{n}pct", f"coco/ismt_{n}pct", keys) for name, keys in ABLATIONS.items() for n in (1, 10)),
    *((f"coco/stac_{n}pct", f"coco/ismt_{n}pct", STAC) for n in (1, 2, 5, 10, 100)),
    *((f"coco/supervised_{n}pct", f"coco/ismt_{n}pct", SUPERVISED) for n in (1, 2, 5, 10, 100)),
    *((f"voc/stac_{sets}", f"voc/ismt_{sets}", STAC) for sets in ("voc12", "voc12_coco20")),
    ("voc/supervised", "voc/ismt_voc12", SUPERVISED | {"DATASETS.UNLABELED": ()}),
    ("small/stac", "small/ismt", STAC),
    ("small/supervised", "small/ismt_plus", {"ISMT.SUPERVISED_TWIN": True}),
]


@pytest.mark.parametrize(("name", "parent", "expected"), VARIANTS, ids=[name for name, *_ in VARIANTS])
def test_a_variant_differs_from_its_parent_in_what_it_names(name, parent, expected):
    own, theirs = (dict(flatten(load_config(f"{each}.yaml", ["ISMT.NAME", ""]))) for each in (name, parent))
    assert {key: value for key, value in own.items() if value != theirs[key]} == expected


def test_the_papers_configs_have_the_papers_values():
    for name in ("coco/ismt_10pct.yaml", "voc/ismt_voc12.yaml", "small/ismt.yaml"):
        ismt = load_config(name).ISMT
        assert (ismt.SCORE_THRESHOLD, ismt.FUSION_IOU, ismt.EMA_DECAY, ismt.UNLABELED_WEIGHT) == (0.9, 0.5, 0.99, 2)
        assert (ismt.DROPBLOCK_RATE, ismt.DROPBLOCK_SIZE, ismt.FUSION, len(ismt.HEADS)) == (0.3, 3, "nms", 2)


def write_voc(folder, split, seeds):
    for seed in seeds:
        box, kind = draw(folder / f"JPEGImages/{seed:06}.jpg", seed)
        corners = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
        (folder / "Annotations").mkdir(exist_ok=True)
        (folder / f"Annotations/{seed:06}.xml").write_text(
            f"<annotation><filename>{seed:06}.jpg</filename><size><width>64</width><height>48</height></size>"
            f"<object><name>{('cat', 'dog')[kind]}</name><difficult>0</difficult><bndbox>{corners}</bndbox></object>"
            "</annotation>"
        )
    (folder / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
    (folder / f"ImageSets/Main/{split}.txt").write_text("".join(f"{seed:06}\n" for seed in seeds))


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """COCO and VOC as they unpack. A fold of 1% needs a hundred images."""
    root = tmp_path_factory.mktemp("datasets")
    for stem, seeds in (
        ("instances_train", range(100)),
        ("instances_val", (100, 101)),
        ("image_info_unlabeled", (102,)),
    ):
        images = root / "coco" / f"{stem.rpartition('_')[2]}2017"
        write_coco(root / f"coco/annotations/{stem}2017.json", seeds, images, ("cat", "dog"))
    write_voc(root / "VOC2007", "trainval", (200, 201))
    write_voc(root / "VOC2007", "test", (202, 203))
    write_voc(root / "VOC2012", "trainval", (204, 205))
    return root


@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_config_trains(name, datasets, tiny_config, tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(datasets))
    monkeypatch.setenv("XDG_CACHE_HOME", str(datasets))
    cfg, small = load_config(name), TINY | {"ISMT.BURN_IN_ITERS": 1, "SOLVER.MAX_ITER": 2, "TEST.IMS_PER_BATCH": 50}
    if not cfg.DATASETS.TRAIN:
        small |= {f"DATASETS.{key}": load_config(tiny_config).DATASETS[key] for key in ("TRAIN", "UNLABELED", "TEST")}
    train(name, tmp_path, *pairs(small)).succeeded()
    final = results(tmp_path)["final"]
    assert final["iteration"] == 2 and ("VOC07-11pt-AP50" in final) == name.startswith("voc")
    assert cfg.ISMT.SUPERVISED_TWIN or labels(tmp_path)
