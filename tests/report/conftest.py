import json

import pytest
import yaml

CONFIG = {
    "DATASETS.FOLD": 1,
    "DATASETS.LABELED_PERCENT": 10.0,
    "ISMT.BURN_IN_ITERS": 100,
    "ISMT.NAME": "ismt",
    "ISMT.SCORE_THRESHOLD": 0.9,
    "ISMT.SUPERVISED_TWIN": False,
    "MODEL.WEIGHTS": "resnet18.safetensors",
    "SOLVER.BASE_LR": 0.01,
    "SOLVER.MAX_ITER": 300,
}
DATA = {
    "format_version": 1,
    "classes": ["cat", "dog"],
    "labeled_images": 40,
    "unlabeled_images": 360,
    "test_images": 200,
    "test_boxes": {"cat": 300, "dog": 19},
    "labeled_boxes_per_image": 4.0,
    "data_digest": {"labeled": "aa", "unlabeled": "bb", "test": "cc"},
    "notes": [],
}
PSEUDO = {"pseudo_boxes_per_image": 3.5, "pseudo/top_score": 0.97, "loss_unlabeled/loss_cls": 0.3}


def figures(ap, step):
    """An evaluation, from its AP alone or from all its figures."""
    return (ap if isinstance(ap, dict) else {"AP": ap}) | {"iteration": step, "model": "teacher 1 (FCROIHeads)"}


@pytest.fixture
def make_run(tmp_path):
    """Write a healthy finished run, but for what is given. With `final=None` it has stopped at step 200."""

    def make(name="run", *, config=(), data=(), pseudo=(), burn_in=20.0, final=25.0, twin=False):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        settings = CONFIG | {"ISMT.SUPERVISED_TWIN": twin} | dict(config)
        tree = {"OUTPUT_DIR": str(folder)}
        for key, value in settings.items():
            section, _, leaf = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[leaf] = value
        (folder / "config.yaml").write_text(yaml.safe_dump(tree))
        (folder / "run.json").write_text(json.dumps(DATA | dict(data)))
        steps = 200 if final is None else settings["SOLVER.MAX_ITER"]
        with (folder / "metrics.json").open("w") as log:
            for step in range(20, steps + 1, 20):
                record = {"iteration": step - 1, "total_loss": 100 / step, "loss_labeled/loss_cls": 50 / step}
                print(json.dumps(record | (PSEUDO | dict(pseudo) if step > 100 else {})), file=log)
        stages = {"burn_in": (burn_in, 100), "final": (final, steps)}
        results = {stage: figures(ap, step) for stage, (ap, step) in stages.items() if ap is not None}
        (folder / "results.json").write_text(json.dumps(results))
        return folder

    return make
