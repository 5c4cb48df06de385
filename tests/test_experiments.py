"""scripts/experiments.py, on the tiny project."""

import sys

import pytest
import yaml

from ismt.errors import UserError
from scripts import experiments
from tests.training import ROOT, contents, ismt, results


def test_a_plan_shares_its_burn_in_prints_the_gain_and_repeats_nothing(tiny_config, tmp_path, monkeypatch, capsys):
    methods = {"ours": [str(tiny_config), {}], "ours_twin": [str(tiny_config), {"ISMT.SUPERVISED_TWIN": True}]}
    row = {"train": "labeled/labels.json", "percent": 100, "folds": [1], "methods": list(methods)}
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump({"methods": methods, "data": {"boxes": row}}))
    output = tmp_path / "output"
    monkeypatch.setattr(experiments.subprocess, "call", lambda command: ismt("train", *command[2:]).status)

    def run(*more):
        arguments = [tmp_path / "plan.yaml", "--data", tiny_config.parent, "--output", output, *more]
        monkeypatch.setattr(sys, "argv", ["experiments.py", *map(str, arguments)])
        assert experiments.main() == 0
        return capsys.readouterr().out

    assert "1 of 2 runs have finished" in run("--only", "*/ours/*")
    table, ours, twin = run(), output / "boxes/ours/fold1", output / "boxes/ours_twin/fold1"
    assert "Going on from the burn-in" in (twin / "log.txt").read_text()
    burn_in, final = (results(ours)[stage]["AP"] for stage in ("burn_in", "final"))
    assert f"| boxes | ours | 1 | {burn_in:.1f} | {final:.1f} | {final - results(twin)['final']['AP']:+.1f} |" in table

    before = contents(output)
    assert run() == table and contents(output) == before
    with pytest.raises(UserError, match=r"was run with another ISMT\.EMA_DECAY\."):
        run("--set", "ISMT.EMA_DECAY", "0.5")


def test_the_shipped_plan_shares_a_burn_in_only_within_a_recipe_and_a_fold(tmp_path):
    plan = experiments.read_plan(ROOT / "scripts/small_protocol.yaml", tmp_path, [])
    keys = {experiment.name: experiment.burn_in() for experiment in plan}
    assert {name for name, key in keys.items() if key == keys["homeobjects_2pct/ismt_plus/fold1"]} == {
        "homeobjects_2pct/ismt_plus/fold1",
        "homeobjects_2pct/ismt_plus_twin/fold1",
        "homeobjects_2pct_and_foreign_images/ismt_plus/fold1",
        "homeobjects_2pct_ablations/plus_without_memory/fold1",
    }
