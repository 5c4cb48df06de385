import numpy as np
import pytest

from ismt.config_files import load_config
from ismt.pseudo_labels.curator import Curator, selected_labels
from ismt.pseudo_labels.memory import Entry, Memory


def sighting(*per_teacher):
    """Each teacher's boxes of one image, as (x, score) pairs."""
    labels = [
        np.array([[x, 0, x + 5, 5, score, 0] for x, score in boxes], np.float32).reshape(-1, 6) for boxes in per_teacher
    ]
    return Entry("set:a.jpg", "a.jpg", "/a.jpg", 1, 50, 50, labels)


def curator_in(folder, *settings, snapshot=None):
    return Curator(load_config("small/ismt.yaml", settings), Memory.create(folder / "work", snapshot), np.ones(1))


def places(curator):
    return [labels[:, 0].tolist() for labels in curator.labels("set:a.jpg")]


@pytest.mark.parametrize("fusion, wanted", [("nms", [[0, 10], [20]]), ("latest", [[10], []]), ("fixed", [[0], [20]])])
def test_each_teacher_has_its_own_history(tmp_path, fusion, wanted):
    curator = curator_in(tmp_path, "ISMT.FUSION", fusion)
    curator.fuse(sighting([(0, 0.99), (30, 0.89)], [(20, 0.95)]))
    curator.commit()
    curator.fuse(sighting([(10, 0.95)], []))
    assert places(curator) == wanted


def test_an_image_seen_twice_in_a_step_keeps_both_sightings_unless_the_step_fails(tmp_path):
    curator = curator_in(tmp_path)
    curator.fuse(sighting([(0, 0.99)], []))
    curator.fuse(sighting([(10, 0.95)], []))
    assert places(curator) == [[0, 10], []]
    curator.discard()
    curator.commit()
    assert places(curator) == [[], []] and len(curator.memory) == 0


def test_a_snapshot_restores_labels_and_thresholds_and_exports_the_union(tmp_path):
    settings = ("ISMT.SCORE_THRESHOLD", "0.2", "ISMT.BOX_RATE", "1.5")
    curator = curator_in(tmp_path, *settings)
    curator.fuse(sighting([(0, 0.901), (10, 0.601), (20, 0.301)], [(0, 0.801), (30, 0.701), (40, 0.501)]))
    curator.commit()
    curator.save(tmp_path / "snapshot")
    curator.memory.close()
    snapshot = Memory.open(tmp_path / "snapshot")
    assert places(curator_in(tmp_path, *settings, snapshot=tmp_path / "snapshot")) == [[0, 10], [0, 30]]
    ((entry, labels),) = selected_labels(snapshot)
    assert (entry.name, labels[:, 0].tolist()) == ("a.jpg", [0, 30, 10])
