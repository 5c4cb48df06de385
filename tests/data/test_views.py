import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ismt.config_files import load_config
from ismt.data.color import recolor
from ismt.data.loader import TrainingBatches
from ismt.data.views import Picture, Viewer, blend
from ismt.pseudo_labels.memory import Entry, Memory


def white_box(height, width, box):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return pixels


def box_in(pixels):
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def records(folder, sizes, labeled):
    folder.mkdir(exist_ok=True)
    made = []
    for i, (height, width) in enumerate(sizes):
        box = [width // 4, height // 4, width // 2, height // 2]
        Image.fromarray(white_box(height, width, box)).save(folder / f"{i}.jpg", quality=95)
        about = {"height": height, "width": width, "annotations": [{"bbox": box, "category_id": i, "iscrowd": 0}]}
        made.append({"file_name": str(folder / f"{i}.jpg"), **(about if labeled else {})})
    return made


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    height=st.integers(150, 700),
    width=st.integers(150, 700),
    seed=st.integers(0, 1000),
    config=st.sampled_from(["small/ismt.yaml", "small/ismt_plus.yaml"]),
    flip=st.sampled_from(["horizontal", "vertical"]),
)
def test_a_box_survives_the_plain_view_the_memory_and_the_augmented_view(
    tmp_path_factory, height, width, seed, config, flip
):
    viewer = Viewer(load_config(config, ["INPUT.RANDOM_FLIP", flip]))
    box = [width // 5, height // 4, width * 3 // 5, height * 2 // 3]
    picture = Picture(white_box(height, width, box), (height, width))
    plain = viewer.plain(picture)
    detected = plain.placement.to_view(np.array([[*box, 0.95, 2]]))
    np.testing.assert_allclose(detected[0, :4], box_in(plain.pixels), atol=1)

    memory = Memory.create(tmp_path_factory.mktemp("memory") / "work")
    memory.write([Entry("key", "", "", 1, height, width, [plain.placement.to_original(detected)])])
    (stored,) = memory.read("key")
    np.testing.assert_allclose(stored, [[*box, 0.95, 2]], atol=1e-3)

    view = viewer.augmented(picture, 192, "none", np.random.default_rng(seed))
    np.testing.assert_allclose(view.placement.to_view(stored)[0, :4], box_in(view.pixels), atol=1)


def test_a_large_photo_is_decoded_small_but_keeps_its_coordinates(tmp_path):
    (record,) = records(tmp_path, [(3000, 4001)], labeled=True)
    viewer = Viewer(load_config("small/ismt.yaml"))
    picture = viewer.open(record)
    view = viewer.plain(picture)
    assert picture.pixels.shape[0] < 1000 and view.pixels.shape[0] == 224
    np.testing.assert_allclose(
        view.placement.to_view(np.array([[1000, 750, 2000, 1500]]))[0], box_in(view.pixels), atol=1
    )


def test_boxes_that_leave_the_image_are_dropped():
    placement = (
        Viewer(load_config("small/ismt.yaml")).plain(Picture(np.zeros((224, 224, 3), np.uint8), (224, 224))).placement
    )
    rows = np.array([[230, 0, 240, 9, 0], [5, 5, 5, 9, 1], [223, 0, 300, 9, 2], [200, 0, 230, 9, 3]])
    assert placement.to_view(rows).tolist() == [[200, 0, 224, 9, 3]]


def test_a_sliver_of_an_image_still_has_views():
    viewer, picture = Viewer(load_config("small/ismt_plus.yaml")), Picture(np.zeros((1, 3000, 3), np.uint8), (1, 3000))
    assert viewer.plain(picture).pixels.shape == (1, 320, 3)
    assert all(viewer.augmented(picture, 160, "strong", np.random.default_rng(i)).pixels.size for i in range(10))


@pytest.mark.parametrize("kind, share", [("none", 0), ("jitter", 0.8), ("half_strong", 0.5), ("strong", 1)])
def test_how_often_colours_change(kind, share):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(12, 12, 3), dtype=np.uint8)
    original = image.copy()
    assert np.mean([not np.array_equal(recolor(image, kind, rng), image) for _ in range(400)]) == pytest.approx(
        share, abs=0.06
    )
    np.testing.assert_array_equal(image, original)


def test_blending_averages_and_fills_with_grey():
    mixed = blend(np.full((1, 2, 3), 10, np.uint8), np.full((2, 1, 3), 250, np.uint8))
    assert mixed[..., 0].tolist() == [[130, 69], [189, 128]]


@pytest.fixture
def sets(tmp_path):
    return records(tmp_path / "l", [(40, 60)] * 3, True), records(tmp_path / "u", [(40, 60), (60, 40)] * 3, False)


def test_a_step_has_the_same_images_on_any_number_of_processes(sets):
    cfg = load_config("small/ismt_plus.yaml")
    whole, halves = TrainingBatches(cfg, *sets)[2000], [TrainingBatches(cfg, *sets, rank, 2)[2000] for rank in (0, 1)]
    for kind in (0, 1):
        for place, sample in enumerate(whole[kind]):
            np.testing.assert_array_equal(sample.view.pixels, halves[place % 2][kind][place // 2].view.pixels)


def test_unlabeled_images_join_after_the_burn_in_and_each_is_seen_once_an_epoch(sets):
    batches = TrainingBatches(load_config("small/ismt.yaml"), *sets)
    assert batches[1199].unlabeled == []
    samples = [sample for step in (1200, 1201, 1202) for sample in batches[step].unlabeled]
    seen = [sample.position for sample in samples]
    assert sorted(seen[:6]) == sorted(seen[6:]) == list(range(6)) and seen[:6] != seen[6:]
    for plain in (sample.for_teachers for sample in samples):
        assert (plain.placement.scale > 0).all() and plain.pixels[-1, -1].max() < 5
    assert {sample.view.placement.scale[0] > 0 for sample in samples} == {True, False}


def test_a_twin_spends_the_same_budget_on_labeled_images(sets):
    batch = TrainingBatches(load_config("small/supervised.yaml"), sets[0], [])[1200]
    assert (len(batch.labeled), len(batch.unlabeled)) == (8, 0)


def test_a_twins_stand_ins_are_blended_as_unlabeled_images_are(sets):
    batch = TrainingBatches(load_config("small/supervised.yaml", ["INPUT.MIXUP", "1"]), sets[0], [])[1200]
    assert [len(sample.targets) for sample in batch.labeled] == [1] * 4 + [2] * 4


@pytest.mark.parametrize("flip, mirrored", [("horizontal", [True, False] * 2), ("none", [False] * 4)])
def test_the_teachers_see_an_image_differently_at_each_visit(sets, flip, mirrored):
    batches = TrainingBatches(load_config("small/ismt_plus.yaml", ["INPUT.RANDOM_FLIP", flip]), sets[0], sets[1][:1])
    views = [sample.for_teachers for sample in batches[1200].unlabeled]
    assert [view.placement.scale[0] < 0 for view in views] == mirrored
    assert len({view.pixels.shape for view in views}) == 3
    for view in views:
        found = view.placement.to_original(np.array([box_in(view.pixels)]))
        np.testing.assert_allclose(found, [[15, 10, 30, 20]], atol=0.5)


def test_a_blended_view_names_both_of_its_images(sets):
    cfg = load_config("small/ismt.yaml", ["INPUT.MIXUP", "1", "INPUT.UNLABELED_COLOR", "none"])
    samples = [sample for sample in TrainingBatches(cfg, *sets)[1200].unlabeled if len(sample.sources) == 2]
    assert samples
    for sample in samples:
        for _, placement in sample.sources:
            height, width = placement.original_size
            x0, y0, x1, y1 = placement.to_view(np.array([[width // 4, height // 4, width // 2, height // 2]]))[
                0
            ].astype(int)
            assert sample.view.pixels[y0 + 4 : y1 - 4, x0 + 4 : x1 - 4].min() > 110
