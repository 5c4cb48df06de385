"""scripts/experiments.py, on the tiny project."""

import os
import signal
import sys
from types import SimpleNamespace

import pytest
import yaml
from PIL import Image

from ismt.errors import UserError
from ismt.storage.run_folder import RunFolder
from scripts import experiments
from scripts.protocol.plan import read_plan
from scripts.protocol.summary import class_shares
from tests.training import ROOT, contents, ended, results, started


@pytest.fixture
def arguments(tiny_config, tmp_path):
    def arguments(methods):
        row = {"train": "labeled/labels.json", "percent": 100, "folds": [1], "methods": list(methods)}
        plan = {"methods": {name: [str(tiny_config), keys] for name, keys in methods.items()}, "data": {"boxes": row}}
        (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
        return list(map(str, [tmp_path / "plan.yaml", "--data", tiny_config.parent, "--output", tmp_path / "output"]))

    return arguments


@pytest.fixture
def run(arguments, monkeypatch, capsys):
    def run(methods, *more, status=0):
        monkeypatch.setattr(sys, "argv", ["experiments.py", *arguments(methods), *more])
        assert experiments.main() == status
        return capsys.readouterr().out

    return run


def test_a_plan_shares_its_burn_in_prints_the_gain_and_repeats_nothing(run, tmp_path):
    methods = {"ours": {}, "baseline": {"ISMT.SUPERVISED_TWIN": True}, "left_out": {"ISMT.FUSION": "latest"}}
    chosen, output = ("--only", "*/ours/*", "*/baseline/*"), tmp_path / "output"
    table = run(methods, *chosen, "--jobs", "2", "--plot")
    ours, twin = output / "boxes/ours/fold1", output / "boxes/baseline/fold1"
    assert "Going on from the burn-in" in (twin / "log.txt").read_text()
    burn_in, final = (results(ours)[stage]["AP"] for stage in ("burn_in", "final"))
    assert f"| boxes | ours | 1 | {burn_in:.1f} | {final:.1f} | {final - results(twin)['final']['AP']:+.1f} |" in table
    assert "2 of 3 runs have finished" in table
    with Image.open(output / "ap.png") as picture:
        assert {(31, 119, 180), (255, 127, 14)} <= {color for _, color in picture.convert("RGB").getcolors(2**20)}

    before = contents(output)
    assert run(methods, *chosen) == run(methods, "--only") == table and contents(output) == before
    with pytest.raises(UserError, match=r"was run with another ISMT\.EMA_DECAY\."):
        run(methods, "--set", "ISMT.EMA_DECAY", "0.5")
    (ours / "model_final.pth").unlink()
    with pytest.raises(UserError, match=r"ours/fold1 was run with another ISMT\.BOX_RATE\."):
        run(methods, "--set", "ISMT.BOX_RATE", "0.5")
    assert "1 of 3" in run(methods | {"baseline": {"ISMT.SUPERVISED_TWIN": True, "ISMT.BOX_RATE": 0.5}}, "--only")
    with pytest.raises(UserError, match="matches ours"):
        run(methods, "--only", "ours")


def test_the_worst_class_counts_only_classes_with_enough_test_boxes():
    def run(**aps):
        final = {f"AP-{name}": ap for name, ap in aps.items()}
        return SimpleNamespace(results={"final": final}, data={"test_boxes": {"cat": 20, "dog": 19, "owl": 50}})

    assert class_shares(run(cat=3.0, dog=0.0, owl=1.0), run(cat=4.0, dog=9.0, owl=0.0)) == [0.75]


def test_no_run_starts_after_one_has_failed(run, tmp_path):
    methods = {"broken": {"MODEL.WEIGHTS": "missing.pth"}, "sound": {}}
    assert "0 of 2 runs have finished" in run(methods, status=2)
    assert not (tmp_path / "output/boxes/sound").exists()


def test_ctrl_c_saves_the_running_run_and_starts_none_that_waits(arguments, tmp_path):
    endless = {"ISMT.BURN_IN_ITERS": 99_000, "SOLVER.MAX_ITER": 100_000, "SOLVER.CHECKPOINT_PERIOD": 0}
    methods = {"ours": endless, "twin": endless | {"ISMT.SUPERVISED_TWIN": True}}
    with started("scripts/experiments.py", *arguments(methods), "--jobs", "2") as job:
        assert any("AP50" in line for line in job.stdout), job.stderr.read()
        os.killpg(job.pid, signal.SIGINT)
        status, out, err = ended(job)
    assert status == 130 and "0 of 2 runs have finished" in out and "Traceback" not in err
    assert RunFolder(tmp_path / "output/boxes/ours/fold1").steps() and not (tmp_path / "output/boxes/twin").exists()


def test_the_shipped_plan_shares_burn_ins_and_twins_only_within_a_recipe_and_a_fold(tmp_path):
    plan = {each.name: each for each in read_plan(ROOT / "scripts/small_protocol.yaml", tmp_path, tmp_path, [])}
    twin = plan["homeobjects_2pct/ismt_plus_twin/fold1"]
    compared = {
        "homeobjects_2pct/ismt_plus/fold1",
        "homeobjects_2pct_and_foreign_images/ismt_plus/fold1",
        "homeobjects_2pct_ablations/plus_without_memory/fold1",
    }
    assert {name for name, each in plan.items() if twin.is_twin_of(each)} == compared
    assert {name for name, each in plan.items() if twin.shares_burn_in(each)} == {twin.name, *compared}
