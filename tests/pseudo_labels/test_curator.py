import numpy as np
import pytest

from ismt.config_files import load_config
from ismt.pseudo_labels.curator import Curator, selected_labels
from ismt.pseudo_labels.fusion import consensus
from ismt.pseudo_labels.memory import Entry, Memory
from ismt.pseudo_labels.selection import background_views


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


def test_a_consensus_passes_what_the_teachers_agree_on_and_doubts_the_rest(tmp_path):
    curator = curator_in(tmp_path, "ISMT.CONSENSUS", "True", "ISMT.SCORE_THRESHOLD", "0.5")
    curator.fuse(sighting([(0, 0.9), (10, 0.8)], [(1, 0.3), (20, 0.6)]))
    curator.commit()
    (taught,), (doubts,), _ = curator.labels_and_doubts("set:a.jpg")
    np.testing.assert_allclose(taught, [[0.25, 0, 5.25, 5, 0.6, 0]], rtol=1e-6)
    np.testing.assert_allclose(doubts[:, [0, 4]], [[10, 0.4], [20, 0.3]], rtol=1e-6)
    assert [labels[:, 0].tolist() for labels in curator.opinions("set:a.jpg")] == [[0, 10], [20]]
    curator.save(tmp_path / "snapshot")
    ((_, exported),) = selected_labels(Memory.open(tmp_path / "snapshot"))
    np.testing.assert_array_equal(exported, taught)


@pytest.mark.parametrize("top, taught, doubted", [(0.45, [], [0.45 * 0.75, 0.3]), (0.65, [0.65, 0.4], [])])
def test_a_weak_box_is_taught_and_exported_only_beside_a_strong_one(tmp_path, top, taught, doubted):
    settings = {"SCORE_THRESHOLD": 0.3, "EMPTY_BELOW": 0.6, "CONSENSUS": True}
    curator = curator_in(tmp_path, *(word for key, value in settings.items() for word in (f"ISMT.{key}", str(value))))
    curator.fuse(sighting(*[[(0, top), (10, 0.4)]] * 2))
    curator.commit()
    curator.save(tmp_path / "snapshot")
    (labels,), (doubts,), empty = curator.labels_and_doubts("set:a.jpg")
    ((_, exported),) = selected_labels(Memory.open(tmp_path / "snapshot"))
    assert labels[:, 4].tolist() == exported[:, 4].tolist() == pytest.approx(taught)
    assert doubts[:, 4].tolist() == pytest.approx(doubted) and empty == (not taught)


@pytest.mark.parametrize("score, empty", [(0.85, False), (0.5, True), (None, False)])
def test_an_image_is_empty_by_its_scores_whatever_the_threshold_and_never_if_unseen(tmp_path, score, empty):
    curator = curator_in(tmp_path, "ISMT.EMPTY_BELOW", "0.6", "ISMT.SCORE_THRESHOLD", "0.9")
    if score:
        curator.fuse(sighting([(0, score)], []))
    curator.commit()
    assert curator.labels_and_doubts("set:a.jpg").empty == empty


def test_every_teacher_has_an_equal_say_in_a_consensus():
    labels = sighting([(0, 0.9), (10, 0.3)], [(10, 0.3)], [(10, 0.6), (20, 0.6)]).labels
    np.testing.assert_allclose(consensus(labels, 0.5)[:, [0, 4]], [[10, 0.4], [0, 0.3], [20, 0.2]], rtol=1e-6)


def test_an_empty_image_that_is_blended_with_a_labelled_one_is_no_background_view():
    labels = {"found": [np.ones((1, 6))], "empty": [np.ones((0, 6))], "blank": [np.ones((0, 6))]}
    views = [["empty", "found"], ["blank", "empty"], ["found"]]
    assert background_views(views, labels, {"empty", "blank"}) == ["blank"]
