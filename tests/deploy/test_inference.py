import threading

import numpy as np
import pytest
import torch

from ismt import Predictor
from ismt.deploy.inference import detect_batches, in_lanes, plan_batches


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_lanes_keep_the_order_use_one_thread_each_and_stop_when_closed(two_threads):
    started, both = [], threading.Barrier(2, timeout=30)

    def work(item):
        started.append(item)
        if item < 2:
            both.wait()
        return item, torch.get_num_threads()

    results = in_lanes(work, range(100), 2)
    assert [next(results) for _ in range(3)] == [(0, 1), (1, 1), (2, 1)]
    results.close()
    assert len(started) == 5 and torch.get_num_threads() == 2


def test_lanes_find_what_one_thread_does_and_leave_a_training_model_as_it_was(run, data, two_threads):
    predictor = Predictor(run, 0.05, "cpu")
    model, records = predictor.model.train(), [{"file_name": file} for file in data.spare[:24]]

    def found():
        batches = detect_batches(model, predictor.trained.cfg, records, plan_batches(records, 3))
        return np.concatenate([seen.per_teacher[0] for batch in batches for seen in batch.values()])

    in_two = found()
    torch.set_num_threads(1)
    np.testing.assert_array_equal(in_two, found())
    assert len(in_two) and model.backbone.training
