"""The memory's file format."""

from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismt.errors import UserError
from ismt.pseudo_labels.memory import Entry, Memory
from tests.training import flip_bit


def entry(key, counts):
    rng = np.random.default_rng(counts)
    return Entry(key, key, f"/{key}", 7, 48, 64, [rng.random((count, 6), np.float32) for count in counts])


def plain(entries):
    return [(*each[:-1], [rows.tolist() for rows in each.labels]) for each in entries]


def snapshot(folder, entries):
    (folder / "snapshot").unlink(missing_ok=True)
    with closing(Memory.create(folder / "working")) as memory:
        memory.write(entries)
        memory.set_facts(thresholds=[0.25, 0.5])
        memory.save(folder / "snapshot")
    return folder / "snapshot"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("odd name?#%41")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.text("a'%é\0", max_size=2), st.lists(st.integers(0, 3), min_size=1, max_size=3))))
def test_the_last_entry_of_each_key_comes_back_in_order(folder, written):
    entries = [entry(*pair) for pair in written]
    with closing(Memory.open(snapshot(folder, entries))) as memory:
        assert plain(memory) == plain(each for _, each in sorted({each.key: each for each in entries}.items()))


def test_a_flipped_bit_is_refused_or_harmless(folder):
    entries = [entry(key, [2, 1]) for key in "abc"]
    path = snapshot(folder, entries)
    for position in np.flatnonzero(np.frombuffer(path.read_bytes(), np.uint8)):
        flip_bit(path, position)
        with suppress(UserError), closing(Memory.open(path)) as memory:
            assert plain(memory) == plain(entries) and memory.fact("thresholds") == [0.25, 0.5], position
            assert "b" in memory
        flip_bit(path, position)


def test_a_working_copy_leaves_its_snapshot_alone(folder):
    path = snapshot(folder, [entry("a", [1]), entry("b", [1])])
    before = path.read_bytes()
    with closing(Memory.create(folder / "copy", path)) as memory:
        memory.keep_only({"b"})
        assert memory.read("a") is None and len(memory.read("b")[0]) == 1
    assert path.read_bytes() == before


def test_rewriting_does_not_grow_the_file(folder):
    rng, sizes = np.random.default_rng(0), []
    with closing(Memory.create(folder / "long")) as memory:
        for _ in range(30):
            memory.write(entry(str(key), rng.integers(0, 100, 2).tolist()) for key in range(200))
            memory.save(folder / "saved")
            sizes.append((folder / "saved").stat().st_size)
    assert sizes[-1] < 1.1 * sizes[9]
