"""Mixed precision and GPUs, through the command. The CUDA tests run wherever there are GPUs."""

import math

import pytest
import torch

from tests.training import Job, before_step, command, labels, lines, train

GPUS = torch.cuda.device_count()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not GPUS, reason="no CUDA device"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision, optimizer", [("bf16", "AdamW"), ("fp16", "SGD")])
def test_a_run_trains_and_resumes_in_16_bits_and_stores_fp32(tiny_config, tmp_path, device, precision, optimizer):
    settings = ["MODEL.DEVICE", device, "MODEL.PRECISION", precision, "SOLVER.OPTIMIZER", optimizer]
    assert f"{device} in {precision}" in train(tiny_config, tmp_path, *settings, "SOLVER.MAX_ITER", 5).succeeded().out
    train(tiny_config, tmp_path, "--resume", *settings, "SOLVER.MAX_ITER", 7).succeeded()
    saved = torch.load(tmp_path / "model_0000007.pth")
    tensors = [*saved["model"].values(), *(v for each in saved["solver"]["moments"].values() for v in each.values())]
    assert {(t.dtype, t.device.type) for t in tensors if t.is_floating_point()} == {(torch.float32, "cpu")}
    assert math.isfinite(lines(tmp_path)[-1]["total_loss"]) and len(labels(tmp_path)) == 5


@pytest.mark.parametrize("device", DEVICES)
def test_an_fp16_overflow_skips_its_step_and_lowers_the_scale(tiny_config, tmp_path, device, monkeypatch):
    scales = []

    def overflow_once(trainer):
        scaler = trainer.solver.scaler
        scales.append(scaler.get_scale())
        if trainer.iter in (1, 2):
            scaler.update(2.0**40 if trainer.iter == 1 else 1.0)

    before_step(overflow_once, monkeypatch.setattr)
    settings = ["MODEL.DEVICE", device, "MODEL.PRECISION", "fp16", "SOLVER.MAX_ITER", 4]
    assert "Skipped step 1" in train(tiny_config, tmp_path, *settings).succeeded().out
    assert scales[2] == 2.0**39


@pytest.mark.skipif(GPUS < 2, reason="fewer than two CUDA devices")
def test_two_gpus_train_on_nccl(tiny_config, tmp_path):
    Job(command(tiny_config, tmp_path, "MODEL.DEVICE", "cuda"), processes=2).wait().succeeded()
    assert len(labels(tmp_path)) == 5
