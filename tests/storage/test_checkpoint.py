import os
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ismt.errors import DamagedFile
from ismt.storage.checkpoint import load_checkpoint, save_checkpoint
from tests.training import flip_bit


@settings(derandomize=True, deadline=None)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_damage_is_refused_or_harmless(tmp_path_factory, share, cut):
    path, values = tmp_path_factory.getbasetemp() / "damaged.pth", torch.arange(500.0)
    save_checkpoint(path, {"model": {"weight": values}, "step": 3})
    position = int(share * path.stat().st_size)
    os.truncate(path, position) if cut else flip_bit(path, position)
    with suppress(DamagedFile):
        contents = load_checkpoint(path)
        assert not cut and contents["step"] == 3 and contents["model"]["weight"].equal(values)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_never_runs_code(tmp_path):
    torch.save({"model": MakesFolder(tmp_path / "ran")}, tmp_path / "model.pth")
    with pytest.raises(DamagedFile, match="could run code"):
        load_checkpoint(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()
