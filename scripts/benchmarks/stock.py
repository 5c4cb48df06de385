"""Unmodified Detectron2 in fp32, with the detector of one of our configs and one ROI head."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import inference_on_dataset
from detectron2.utils.events import EventStorage

from ismt.config_files import flatten, get_key, set_key
from ismt.deploy.stock import STOCK_PARTS
from ismt.modeling.weights import stock_names
from ismt.storage.weight_files import locate_weights, read_weights
from scripts.benchmarks.ours import configure
from scripts.benchmarks.timing import seconds, step_time


def stock_config(config: str, data: Path, *settings: str) -> CfgNode:
    ours, cfg = configure(config, data, *settings), get_cfg()
    for key, _ in flatten(cfg.clone()):
        if key.startswith(("MODEL.", "INPUT.")):
            set_key(cfg, key, STOCK_PARTS.get(key, get_key(ours, key)))
    register_coco_instances("timed", {}, str(data), str(data.parent))
    DatasetCatalog.get("timed")
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(MetadataCatalog.get("timed").thing_classes)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = ("timed",)
    cfg.DATALOADER.NUM_WORKERS = 8 if torch.cuda.is_available() else 2
    cfg.MODEL.WEIGHTS = str(locate_weights(cfg.MODEL.WEIGHTS))  # so that no download is timed
    cfg.SOLVER.BASE_LR = ours.SOLVER.BASE_LR
    return cfg


def load_backbone(model: torch.nn.Module, name: str) -> None:
    """The ImageNet weights that our side has too, since proposals, and so the work, depend on them."""
    model.load_state_dict(stock_names(read_weights(Path(name))["model"]), strict=False)


@contextmanager
def stepper(config: str, data: Path, images: int, *settings: str) -> Iterator[Callable[[], None]]:
    cfg = stock_config(config, data, *settings)
    cfg.SOLVER.IMS_PER_BATCH = images
    with tempfile.TemporaryDirectory() as cfg.OUTPUT_DIR, EventStorage():
        trainer = DefaultTrainer(cfg)
        load_backbone(trainer.model, cfg.MODEL.WEIGHTS)
        yield trainer.run_step


def step_seconds(config: str, data: Path, images: int, count: int) -> float:
    with stepper(config, data, images) as step:
        return step_time(step, count)


def predictor(cfg: CfgNode) -> DefaultPredictor:
    weights, cfg.MODEL.WEIGHTS = cfg.MODEL.WEIGHTS, ""
    made = DefaultPredictor(cfg)
    load_backbone(made.model, weights)
    return made


def inference_rate(config: str, data: Path, images: int) -> float:
    made = predictor(stock_config(config, data))
    records = DatasetCatalog.get("timed")[:images]
    loader = build_detection_test_loader(
        records, mapper=DatasetMapper(made.cfg, False), num_workers=made.cfg.DATALOADER.NUM_WORKERS
    )
    made(cv2.imread(records[0]["file_name"]))
    return len(records) / seconds(lambda: inference_on_dataset(made.model, loader, None))


def predictor_rate(config: str, data: Path, folder: Path) -> float:
    """Loading the model and detecting. It writes nothing."""
    cfg, files = stock_config(config, data, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.5"), sorted(folder.glob("*.jpg"))

    def predict() -> None:
        made = predictor(cfg)
        for file in files:
            made(cv2.imread(str(file)))

    return len(files) / seconds(predict)
