import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ismt.engine.ranks import all_gather
from ismt.engine.soap import BETAS, Soap, input_axes, renew_bases, rotate
from tests.training import Job, before_step, command, outcome, train

SOAP = ["SOLVER.OPTIMIZER", "SOAP", "SOLVER.MAX_ITER", "12"]


def soap(parameters, rotated=(), lr=0.02, weight_decay=0.0, name="SOAP"):
    groups = [{"params": parameters, "lr": lr, "weight_decay": weight_decay}]
    return Soap(groups, {weight: input_axes(weight, cells=4) for weight in rotated}, BETAS[name])


@pytest.mark.parametrize("name, stock_betas", [("SOAP", {"betas": (0.9, 0.99)}), ("AdamW", {})])
def test_parameters_that_are_not_rotated_get_adamw(name, stock_betas):
    torch.manual_seed(0)
    ours = [torch.randn(3), torch.randn(4, 5, 3, 3).to(memory_format=torch.channels_last)]
    theirs = [parameter.clone() for parameter in ours]
    optimizer = soap(ours, weight_decay=0.5, name=name)
    stock = torch.optim.AdamW(theirs, 0.02, weight_decay=0.5, **stock_betas)
    for step in range(5):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = torch.randn_like(own)
        optimizer.take_step(step)
        stock.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("shape", [(3, 10), (3, 24), (3, 6, 2, 2)], ids=["plain", "pooled", "convolution"])
def test_correlated_inputs_are_learnt_far_faster_than_by_adam(shape, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    torch.manual_seed(0)
    inputs = (torch.randn(256, *shape[1:]) * 0.05 + torch.randn(256, *[1] * len(shape[1:]))).to(device).flatten(1)
    wanted = inputs @ torch.randn(3, inputs.shape[1]).to(device).T * 0.3

    def error_left(rotated):
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        weight = torch.zeros(shape, device=device).to(memory_format=layout).requires_grad_()
        optimizer = soap([weight], [weight] * rotated)
        for step in range(100):
            optimizer.zero_grad()
            error = (inputs @ weight.flatten(1).T - wanted).square().mean()
            error.backward()
            optimizer.take_step(step)
        return error.item()

    assert error_left(rotated=True) < 0.1 * error_left(rotated=False)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(shape=st.tuples(*[st.integers(1, 5)] * 3), seed=st.integers(0, 100))
def test_new_bases_keep_the_momentum_and_the_total_variance(shape, seed):
    torch.manual_seed(seed)
    state = {"exp_avg": torch.randn(shape), "exp_avg_sq": torch.rand(shape)}
    for axis, size in zip("ab", shape[1:], strict=True):
        rows = torch.randn(2, size)
        state |= {f"covariance_{axis}": rows.T @ rows, f"basis_{axis}": torch.linalg.qr(torch.randn(size, size)).Q}

    if shape[1] == 1:
        state["basis_a"] = torch.eye(1)

    def invariants():
        return rotate(state["exp_avg"], state["basis_a"].T, state["basis_b"].T), state["exp_avg_sq"].sum((1, 2))

    before = invariants()
    renew_bases(state)
    torch.testing.assert_close(invariants(), before, rtol=1e-4, atol=1e-4)
    rotated = state["basis_b"].T @ state["covariance_b"] @ state["basis_b"]
    torch.testing.assert_close(rotated, rotated.diag().diag(), rtol=0, atol=1e-4)


def test_a_run_resumes_exactly_between_two_bases(tiny_config, tmp_path, monkeypatch):
    train(tiny_config, tmp_path / "whole", *SOAP).succeeded()
    with monkeypatch.context() as patch:
        before_step(lambda trainer: trainer.iter == 6 and signal.raise_signal(signal.SIGTERM), patch.setattr)
        assert train(tiny_config, tmp_path / "parts", *SOAP).status == 75
    train(tiny_config, tmp_path / "parts", "--resume", *SOAP).succeeded()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def other_eigenvectors_and_equal_replicas(rank):
    eigh = torch.linalg.eigh
    torch.linalg.eigh = lambda matrix: eigh(matrix + rank * torch.ones_like(matrix))

    def check(trainer):
        assert len(set(all_gather(sum(p.sum().item() for p in trainer.model.parameters())))) == 1

    before_step(check)


def test_replicas_stay_equal_though_they_find_other_eigenvectors(tiny_config, tmp_path):
    Job(command(tiny_config, tmp_path, *SOAP), 2, other_eigenvectors_and_equal_replicas).wait().succeeded()
