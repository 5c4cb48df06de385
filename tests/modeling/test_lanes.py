import signal
import threading
import time

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from ismt.modeling.lanes import can_halve, in_halves, in_lanes, lots
from tests.training import before_step, outcome, train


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


@pytest.mark.parametrize("widths, halves", [([9, 1, 5, 3, 7], [[0, 4], [2, 3, 1]]), ([4, 6], [[1], [0]])])
def test_images_are_halved_by_their_shape(two_threads, widths, halves):
    assert in_halves(list, [torch.zeros(3, 4, width) for width in widths], []) == halves


def test_what_a_lane_draws_does_not_depend_on_which_is_first(two_threads):
    def drawn(late):
        def draw(half):
            time.sleep(0.05 * (half == late))
            return lots(3, device="cpu").tolist()

        torch.manual_seed(0)
        return in_halves(draw, [torch.zeros(3, 4, 4)] * 2, [])

    assert drawn([0]) == drawn([1]) != drawn([1])[::-1]


def test_no_lane_has_to_make_a_gradient_accumulator_which_could_deadlock():
    weight, turn = torch.nn.Parameter(torch.ones(2)), threading.Lock()

    def mark_accumulator(_):
        with turn:  # an accumulator that nothing else holds is gone, with its marks, before the next turn
            marks = get_gradient_edge(weight).node.metadata
            marks["uses"] = marks.get("uses", 0) + 1
            return marks["uses"]

    assert sorted(in_halves(mark_accumulator, [torch.zeros(3, 4, 4)] * 2, [weight, torch.ones(2)])) == [1, 2]


def test_a_run_in_two_lanes_resumes_exactly(tiny_config, tmp_path, monkeypatch, two_threads):
    settings = ["MODEL.RESNETS.NORM", "GN", "MODEL.RESNETS.STEM_OUT_CHANNELS", 32]
    settings += ["MODEL.RESNETS.RES2_OUT_CHANNELS", 32, "MODEL.RESNETS.WIDTH_PER_GROUP", 32]
    train(tiny_config, tmp_path / "whole", *settings).succeeded()

    def stop(trainer):
        assert trainer._in_halves and can_halve(trainer.model.device, 4)
        if trainer.iter == 6:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        before_step(stop, patch.setattr)
        assert train(tiny_config, tmp_path / "parts", *settings).status == 75
    train(tiny_config, tmp_path / "parts", "--resume", *settings).succeeded()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
