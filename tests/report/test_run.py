import json

import pytest

from ismt.errors import UserError
from ismt.report.run import Run, read_runs


def test_a_resumed_and_torn_log_keeps_the_last_values(make_run):
    folder = make_run(final=None)
    (folder / "metrics.json").write_text(
        '{"iteration": 19, "total_loss": 3}\n{"iteration": 39, "total_loss": 9}\n{"iteration": 59, "tot\n'
        '{"iteration": 39, "total_loss": 2, "pseudo/precision": NaN}\n{"iteration": 39, "bbox/AP": 7.5}\n{"itera'
    )
    run = Run(folder)
    assert run.series("total_loss") == [(20, 3), (40, 2)]
    assert run.series("pseudo/precision") == []
    assert {step: each["AP"] for step, each in run.evaluations.items()} == {40: 7.5, 100: 20.0}


def test_a_lengthened_run_is_unfinished_again(make_run):
    folder = make_run()
    (folder / "model_final.pth").touch()
    assert Run(folder).finished
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("MAX_ITER: 300", "MAX_ITER: 600"))
    assert not Run(folder).finished


def test_each_folder_is_read_once_with_its_twin(make_run):
    folder, twin = make_run(), make_run("run/twin", twin=True)
    assert [run.folder for run in read_runs([folder, folder / ".." / "run", twin])] == [folder, twin]


@pytest.mark.parametrize("config", [None, "", "MODEL: {DEVICE: cpu}", "{[", "!!python/name:os.getcwd"])
def test_a_folder_that_is_no_run_is_named(tmp_path, config):
    if config is not None:
        (tmp_path / "config.yaml").write_text(config)
    with pytest.raises(UserError, match="is not a run") as error:
        Run(tmp_path)
    assert str(tmp_path) in str(error.value)


def test_a_damaged_results_file_is_named(make_run):
    folder = make_run()
    (folder / "results.json").write_text(json.dumps({"final": {"AP": 1}})[:-3])
    with pytest.raises(UserError, match=r"results\.json cannot be read"):
        Run(folder).results.get("final")
