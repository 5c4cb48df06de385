"""Which images keep their labels, and which are held out for testing."""

from collections.abc import Sequence

import numpy as np

from ismt.data.dataset import stable_number


def stac_fold(count: int, percent: float, fold: int) -> set[int]:
    """The positions, in annotation-file order, that are labeled. STAC draws with replacement, so some repeat."""
    if percent >= 100:
        return set(range(count))
    return set(np.random.RandomState(fold).choice(count, size=int(percent / 100 * count)).tolist())


def hold_out(names: Sequence[str], share: float) -> set[str]:
    """That share of the names, and at least one. The choice depends on no seed, order or label."""
    return set(sorted(names, key=stable_number)[: max(1, round(share * len(names)))])
