import pytest

from ismt.errors import UserError
from ismt.storage.run_folder import RunFolder, find_model


def folder_of(path, steps):
    folder = RunFolder(path)
    for step in steps:
        folder.checkpoint(step).touch()
        folder.memory(step).touch()
    return folder


def test_pruning_deletes_only_old_checkpoints_and_their_snapshots(tmp_path):
    folder = folder_of(tmp_path, [5, 10, 200])
    others = {"model_best.pth", "model_burn_in.pth", "model_5.pth", "memory_mine.sqlite", "model_0000005 copy.pth"}
    for name in others:
        (tmp_path / name).touch()
    folder.prune(2)
    kept = {file(step).name for step in (10, 200) for file in (folder.checkpoint, folder.memory)}
    assert {path.name for path in tmp_path.iterdir()} == kept | others


def test_a_runs_model_is_its_final_one_or_else_its_latest(tmp_path):
    with pytest.raises(UserError, match=tmp_path.name):
        find_model(tmp_path)
    folder = folder_of(tmp_path, [5, 10])
    assert find_model(tmp_path) == folder.checkpoint(10)
    folder.final.touch()
    assert find_model(tmp_path) == find_model(folder.final) == folder.final
