"""ISMT's real trainer and commands, with default settings, on ImageNet weights and untrained heads."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

from ismt.cli.allocator import keep_freed_memory
from ismt.cli.main import main
from ismt.config_files import load_config
from ismt.data.splits import load_splits
from ismt.deploy.inference import choose_device, detect_batches, plan_batches
from ismt.engine.progress import Progress
from ismt.engine.run import Run
from ismt.engine.stopping import StopRequest
from ismt.engine.trainer import Trainer
from ismt.pseudo_labels.memory import Entry
from scripts.benchmarks.timing import seconds, step_time


def settings_for(data: Path) -> list[str]:
    # The rate is low so that untrained heads do not diverge while timed.
    return ["DATASETS.TRAIN", str(data), "DATASETS.TEST", "()", "ISMT.BURN_IN_ITERS", "0", "SOLVER.BASE_LR", "1e-5"]


def configure(config: str, data: Path, *settings: str) -> CfgNode:
    return load_config(config, [*settings_for(data), "DATASETS.LABELED_PERCENT", "100", *settings])


@contextmanager
def prepared(config: str, data: Path, images: int | None, *settings: str) -> Iterator[tuple[Run, Trainer]]:
    """A run whose first `images` serve as both the labeled and the unlabeled ones."""
    keep_freed_memory()
    with ExitStack() as cleanup:
        cfg = configure(config, data, "OUTPUT_DIR", cleanup.enter_context(tempfile.TemporaryDirectory()), *settings)
        splits = load_splits(cfg)
        labeled = [record | {"key": record["name"]} for record in splits.labeled][:images]
        unlabeled = [{key: value for key, value in record.items() if key != "annotations"} for record in labeled]
        run = Run(cfg, replace(splits, labeled=labeled, unlabeled=unlabeled), choose_device("auto"), StopRequest())
        yield run, run.build_trainer(cleanup)


@contextmanager
def stepper(config: str, data: Path, images: int, *settings: str) -> Iterator[Callable[[], None]]:
    """Whole self-training steps, logging included. The memory starts with the true boxes, so no image lacks some."""
    batch = ("SOLVER.IMS_PER_BATCH", str(images), "SOLVER.UNLABELED_IMS_PER_BATCH", str(images))
    # Untrained teachers halve the stored scores, and would make every image seem empty.
    settings = (*batch, "ISMT.EMPTY_BELOW", "0", *settings)
    with prepared(config, data, None, *settings) as (run, trainer), EventStorage() as trainer.storage:
        assert trainer.labeler is not None
        for record in run.splits.labeled:
            boxes = np.array([[*box["bbox"], 0.99, box["category_id"]] for box in record["annotations"]], np.float32)
            labels = [boxes.reshape(-1, 6)] * len(run.cfg.ISMT.HEADS)
            trainer.labeler.curator.memory.write([Entry(record["key"], "", "", 0, 0, 0, labels)])
        trainer.register_hooks([Progress(run.cfg, run.splits.unlabeled)])
        run._prepare_folder()
        trainer.before_train()

        def step() -> None:
            trainer.before_step()
            trainer.run_step()
            trainer.after_step()
            trainer.iter += 1

        yield step
        trainer.after_train()


def step_seconds(config: str, data: Path, images: int, count: int, precision: str) -> float:
    with stepper(config, data, images, "MODEL.PRECISION", precision) as step:
        return step_time(step, count)


def evaluation_rate(config: str, data: Path, images: int) -> float:
    with prepared(config, data, images) as (run, _):
        records = run.splits.labeled
        batches = plan_batches(records, run.cfg.TEST.IMS_PER_BATCH)
        list(detect_batches(run.model, run.cfg, records, [[0]]))
        return len(records) / seconds(lambda: list(detect_batches(run.model, run.cfg, records, batches)))


def filling_rate(config: str, data: Path, images: int) -> float:
    with prepared(config, data, images) as (run, trainer), redirect_stderr(io.StringIO()):
        labeler = trainer.labeler
        assert labeler is not None
        list(detect_batches(run.model, run.cfg, run.splits.labeled, [[0]]))
        return len(run.splits.unlabeled) / seconds(lambda: labeler.fill("", lambda: None))


def untrained_model(config: str, data: Path, folder: Path) -> Path:
    command(
        "train",
        "--config-file",
        config,
        "--output",
        str(folder),
        *settings_for(data),
        "ISMT.BURN_IN_ITERS",
        "1",
        "SOLVER.MAX_ITER",
        "1",
    )
    return folder


def predict_rate(model: Path, folder: Path, *flags: str) -> float:
    """The whole command once Python has its imports: loading the model, detecting, and writing the results."""
    import ismt.deploy.predict  # noqa: F401

    with tempfile.TemporaryDirectory() as output:
        taken = seconds(
            lambda: command("predict", str(model), str(folder), "--output", output, "--threshold", "0.5", *flags)
        )
    return len(list(folder.glob("*.jpg"))) / taken


def command(*arguments: str) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        if main(arguments):
            raise RuntimeError(errors.getvalue())
