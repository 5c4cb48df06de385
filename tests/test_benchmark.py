"""What the benchmark's figures rest on. Nothing here is timed."""

import pytest

from ismt.engine.labelling import PseudoLabeler
from scripts.benchmarks import datasets, ours

TINY = ("MODEL.WEIGHTS", "", "INPUT.MIN_SIZE_TRAIN", "64", "INPUT.MIN_SIZE_TEST", "64")


@pytest.mark.parametrize("config", ["small/ismt.yaml", "small/ismt_plus.yaml"])
def test_a_timed_step_teaches_pseudo_boxes_on_every_unlabeled_image(config, tmp_path, monkeypatch):
    data, taught, make = (
        datasets.write_photos(tmp_path / "data", 8, 0.3, classes=20, boxes=6),
        [],
        PseudoLabeler.lessons,
    )

    def lessons(labeler, samples):
        taught.extend(made := make(labeler, samples))
        return made

    with ours.stepper(config, data, 2, *TINY) as step:
        step()  # the warm-up
        monkeypatch.setattr(PseudoLabeler, "lessons", lessons)
        step()
    assert len(taught) == 2 and all(lesson and len(lesson.targets) for lesson in taught)
