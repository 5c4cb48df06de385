"""The package as pip installs it, outside the checkout and with no network."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-index", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd=None, status=0):
    result = subprocess.run(command, cwd=cwd, env=VARIABLES, capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def install(source, folder, *, dependencies=True):
    """A new environment with the package and, if asked, this one's libraries. Returns its `ismt` command."""
    venv.create(folder, symlinks=True)
    if dependencies:
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (packages / "libraries.pth").write_text(
            "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        )
    run(*PIP, "--python", folder / "bin/python", "install", *OFFLINE, "--no-deps", "--ignore-installed", source)
    return folder / "bin/ismt"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("ismt", "configs"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the package"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("ismt-*.whl"))


def test_the_wheel_holds_every_config_and_template_and_the_licence(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    configs = {f"ismt/{path.relative_to(ROOT)}" for path in ROOT.glob("configs/**/*.yaml")}
    templates = {str(path.relative_to(ROOT)) for path in ROOT.glob("ismt/report/templates/*")}
    assert configs and templates and configs | templates <= names
    assert any(name.endswith("/LICENSE") for name in names)


def test_pip_finds_every_dependency_here_and_so_adds_no_second_opencv(wheel):
    output = run(*PIP, "install", *OFFLINE, "--dry-run", f"{wheel}[test]")
    assert "Requirement already satisfied: opencv" in output
    assert all(line.split()[3:] == [] for line in output.splitlines() if line.startswith("Would install"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_runs_the_quickstart(source, wheel, repository, tmp_path):
    ismt = install(wheel if source == "wheel" else f"git+{repository.as_uri()}", tmp_path / "env")
    found = run(ismt.with_name("python"), "-c", "import ismt; print(ismt.__file__)", cwd=tmp_path)
    assert found.startswith(str(tmp_path))
    short = ("SOLVER.MAX_ITER", "4", "ISMT.BURN_IN_ITERS", "2")
    run(ismt, "train", "--config-file", "quickstart.yaml", *short, cwd=tmp_path)
    output = tmp_path / "output/quickstart"
    assert json.loads((output / "results.json").read_text())["final"]["iteration"] == 4
    assert "<html" in (output / "report.html").read_text()


def test_without_detectron2_the_command_says_how_to_get_it(wheel, tmp_path):
    ismt = install(wheel, tmp_path / "env", dependencies=False)
    assert "train" in run(ismt, "--help", cwd=tmp_path)
    message = run(ismt, "train", "--config-file", "quickstart.yaml", cwd=tmp_path, status=2)
    assert "conda install -c conda-forge detectron2" in message
    assert "Traceback" not in message
