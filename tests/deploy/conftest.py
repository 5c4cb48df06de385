import json
import logging
import shutil
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from ismt.cli.main import main
from ismt.data.shapes import shapes_file

CLASSES, IDS = ["círculo", "квадрат", "三角形"], [0, 7, 90]
SHORT = "MODEL.PRECISION fp32 TEST.EVAL_PERIOD 0 SOLVER.WARMUP_ITERS 5 ISMT.SCORE_THRESHOLD 0.15 ISMT.EMA_DECAY 0.8"


@contextmanager
def process_left_as_found():
    """Training takes over the signals and the log."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        logger = logging.getLogger("ismt")
        for handler in logger.handlers[:]:
            logger.removeHandler(handler)
            handler.close()
        logger.propagate = True


@pytest.fixture(scope="session")
def train():
    def train(output, flags, burn_in, steps, *settings):
        lengths = ["ISMT.BURN_IN_ITERS", burn_in, "SOLVER.MAX_ITER", steps]
        words = ["train", "--config-file", "quickstart.yaml", "--output", output, *flags, *lengths, *SHORT.split()]
        with process_left_as_found():
            assert main([str(word) for word in (*words, *settings)]) == 0
        return output

    return train


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The generated shapes as a user's own: odd class ids and names, and a bare folder of 12 unlabeled images."""
    root = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root))
        shapes = shapes_file("labeled").parent
    for split, count in (("labeled", 40), ("test", 10)):
        coco = json.loads((shapes / f"{split}.json").read_text())
        coco["images"] = coco["images"][:count]
        coco["categories"] = [{"id": number, "name": name} for number, name in zip(IDS, CLASSES, strict=True)]
        coco["annotations"] = [
            box | {"category_id": IDS[box["category_id"] - 1]}
            for box in coco["annotations"]
            if box["image_id"] <= count
        ]
        (shapes / f"{split}.json").write_text(json.dumps(coco))
    spare, unlabeled = sorted((shapes / "unlabeled").iterdir()), root / "unlabeled"
    for number in range(12):
        target = unlabeled / ["", "test", "año 2"][number % 3] / f"v1.{number}.png"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(spare.pop(), target)
    (unlabeled / "broken.png").write_bytes(b"not an image")
    flags = ["--labeled", shapes / "labeled.json", "--test", shapes / "test.json"]
    return SimpleNamespace(
        flags=flags, unlabeled=unlabeled, spare=spare, test=shapes / "test", classes=CLASSES, ids=IDS
    )


@pytest.fixture(scope="session")
def run(tmp_path_factory, train, data):
    """A finished run, with snapshots of the memory at steps 70 and 74. Tests must not change it."""
    folder = tmp_path_factory.mktemp("runs") / "first"
    return train(folder, [*data.flags, "--unlabeled", data.unlabeled], 70, 74)


@pytest.fixture
def ismt(capsys, caplog, monkeypatch, tmp_path):
    """Run a command in the test's own folder, check its exit status, and return all that it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("ismt"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("ismt"), "propagate", True)

    def ismt(*words, status=0):
        capsys.readouterr()
        caplog.clear()
        assert main([str(word) for word in words]) == status
        return "".join(capsys.readouterr()) + caplog.text

    return ismt
