import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismt.data.folds import hold_out, stac_fold


@pytest.mark.parametrize(("percent", "images"), [(1, 1174), (2, 2329), (5, 5764), (10, 11285), (100, 118287)])
def test_fold_1_of_train2017_is_stacs(percent, images):
    fold = stac_fold(118287, percent, 1)
    assert len(fold) == images and {98539, 77708, 5192, 98047, 50057} <= fold


def test_folds_differ():
    assert stac_fold(1000, 10, 1) != stac_fold(1000, 10, 2)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(), min_size=1, unique=True), st.floats(0.01, 0.99))
def test_a_hold_out_has_its_share_whatever_the_order(names, share):
    held = hold_out(names, share)
    assert held == hold_out(names[::-1], share) and held <= set(names)
    assert held and abs(len(held) - share * len(names)) <= 1
