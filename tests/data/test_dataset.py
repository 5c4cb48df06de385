from hypothesis import given, settings
from hypothesis import strategies as st

from ismt.data.dataset import Box, Dataset, Problem, stable_number, summarize

coordinates = st.floats(-50, 150) | st.floats()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(coordinates, coordinates, coordinates, coordinates), max_size=6))
def test_every_box_is_inside_the_image_or_reported(corners):
    dataset = Dataset("source", "format")
    dataset.add("a.jpg", "/a.jpg", [Box(i, 0, box) for i, box in enumerate(corners)], (80, 100))
    kept = [box["bbox"] for box in dataset.records[0]["annotations"]]
    assert all(0 <= x0 < x1 <= 100 and 0 <= y0 < y1 <= 80 for x0, y0, x1, y1 in kept)
    assert sum("dropped" in p.kind for p in dataset.problems) == dataset.dropped[0] == len(corners) - len(kept)


def test_made_up_ids_never_change():
    assert stable_number("abc") == 0xBA7816BF8F01C  # SHA-256's published test vector


def test_a_file_name_that_is_not_utf8_can_be_stored():
    dataset = Dataset("source", "format")
    dataset.add("caf\udce9.jpg", "/caf\udce9.jpg")
    assert dataset.records[0]["name"].encode() == rb"caf\udce9.jpg"


def test_a_summary_counts_all_and_shows_a_few():
    assert summarize(Problem("Odd", str(i)) for i in range(7)) == ["Odd (7): 0; 1; 2; 3; 4; ..."]
