import os
import shutil

import pytest

# Before PyTorch is imported. Tiny models gain nothing from threads, and several tests run two processes.
os.environ["OMP_NUM_THREADS"] = "1"
pytest.register_assert_rewrite("tests.training")


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    """A config file with its data beside it. Not to be changed."""
    from tests.training import write_project

    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def tiny_run(tiny_config, tmp_path_factory):
    """The folder of that config's finished run. Not to be changed."""
    from tests.training import train

    folder = tmp_path_factory.mktemp("tiny") / "run"
    train(tiny_config, folder).succeeded()
    return folder


@pytest.fixture
def tiny_run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


@pytest.fixture
def two_threads():
    import torch

    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
