"""scripts/run.sh, on a PATH that has no Python, and with a stand-in for conda that builds in an instant."""

import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLS = "bash cat cksum cp cut dirname flock ln mkdir mktemp readlink rm sed sleep touch uname"
# Called as: env create --prefix FOLDER --file FILE. It holds on for as long as the file `hold` exists.
CONDA = """
echo "$4" >>"$HOME/builds"
mkdir -p "$4/bin" && cp "$6" "$4/asked.yml" && ln -s "$REAL_PYTHON" "$4/bin/python"
touch "$HOME/started"
while [[ -e $HOME/hold ]]; do sleep 0.05; done
echo "solving..."
[[ ! -e $HOME/fail ]] && touch "$4/whole"
"""
SHOW_ENVIRONMENT = ("bash", "-c", 'echo "${PATH%%/bin:*}"')


class Machine:
    def __init__(self, home):
        self.home, self.bin = home, home / "bin"
        self.bin.mkdir(parents=True)
        for tool in filter(None, map(shutil.which, TOOLS.split())):
            (self.bin / Path(tool).name).symlink_to(tool)
        self.variables = {"HOME": str(home), "PATH": str(self.bin), "REAL_PYTHON": sys.executable}
        self.install("micromamba", CONDA)
        self.checkout = self.clone("a checkout")

    def install(self, name, script):
        (self.bin / name).write_text(f"#!/usr/bin/env bash\n{script}")
        (self.bin / name).chmod(0o755)

    def clone(self, name):
        folder = self.home / name
        for part in ("scripts", "ismt/cli"):
            (folder / part).mkdir(parents=True)
        for file in ("scripts/run.sh", "environment.yml", "ismt/__init__.py"):
            shutil.copy(ROOT / file, folder / file)
        (folder / "ismt/cli/main.py").write_text(f"import sys; print({name!r}, sys.argv[1:])")
        return folder

    def start(self, *command, cwd=None):
        return subprocess.Popen(
            [self.checkout / "scripts/run.sh", *command],
            env=self.variables,
            cwd=cwd or self.home,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *command, cwd=None, status=0):
        process = self.start(*command, cwd=cwd)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == status
        return output.strip()

    def environment(self):
        folder = Path(self.run(*SHOW_ENVIRONMENT))
        assert (folder / "whole").exists()
        return folder

    def start_held_build(self):
        (self.home / "hold").touch()
        process = self.start(*SHOW_ENVIRONMENT)
        while not (self.home / "started").exists():
            assert process.poll() is None
            time.sleep(0.02)
        return process

    @property
    def builds(self):
        log = self.home / "builds"
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "my home")


@pytest.mark.parametrize("tool", ["micromamba", "mamba", "conda"])
def test_builds_once_and_again_when_the_file_changes(machine, tool):
    (machine.bin / "micromamba").rename(machine.bin / tool)
    first = machine.environment()
    assert machine.environment() == first
    with (machine.checkout / "environment.yml").open("a") as file:
        file.write("  - scipy\n")
    second = machine.environment()
    assert machine.builds == [str(first), str(second)]


def test_uses_an_active_python_with_detectron2_and_does_not_import_it(machine):
    (machine.home / "site/detectron2").mkdir(parents=True)
    (machine.home / "site/detectron2/__init__.py").write_text("raise SystemExit(1)")
    machine.variables["PYTHONPATH"] = str(machine.home / "site")
    machine.install("python3", 'exec "$REAL_PYTHON" "$@"')
    assert machine.run("python", "-c", "import sys; print(sys.executable)") == sys.executable
    assert not machine.builds


def test_a_folder_named_detectron2_is_not_an_installation(machine):
    venv.create(machine.home / "bare", symlinks=True)
    machine.variables["PATH"] += f":{machine.home}/bare/bin"
    (machine.home / "detectron2").mkdir()
    assert [str(machine.environment())] == machine.builds


def test_checkouts_share_an_environment_but_run_their_own_code(machine):
    first, second = machine.checkout, machine.clone("another")
    assert machine.run("ismt", "a b", "$(id) *", "", cwd=second) == "a checkout ['a b', '$(id) *', '']"
    machine.checkout = second
    assert machine.run("ismt", cwd=first) == "another []"
    assert machine.run("python", "-c", "import ismt; print(ismt.__file__)") == str(second / "ismt/__init__.py")
    assert len(machine.builds) == 1


def test_the_command_gets_the_signals_and_gives_the_status(machine):
    code = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit(75)); print(flush=True); time.sleep(60)"
    process = machine.start("python", "-c", code)
    process.stdout.readline()
    process.send_signal(signal.SIGUSR1)
    process.communicate()
    assert process.returncode == 75


def test_a_failed_build_runs_nothing_and_leaves_nothing(machine):
    (machine.home / "fail").touch()
    assert machine.run(*SHOW_ENVIRONMENT, status=1) == ""
    assert not Path(machine.builds[0]).exists()
    (machine.home / "fail").unlink()
    assert str(machine.environment()) == machine.builds[1]


def test_a_killed_build_is_not_used(machine):
    process = machine.start_held_build()
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    (machine.home / "hold").unlink()
    assert str(machine.environment()) == machine.builds[1]


@pytest.mark.parametrize("locks", [True, False])
def test_simultaneous_calls_end_in_one_whole_environment(machine, locks):
    if not locks:
        (machine.bin / "flock").unlink(missing_ok=True)
    processes = [machine.start_held_build(), machine.start(*SHOW_ENVIRONMENT)]
    time.sleep(0.3)
    (machine.home / "hold").unlink()
    assert {process.communicate()[0].strip() for process in processes} == {str(machine.environment())}
    assert sum(Path(build).exists() for build in machine.builds) == 1
    assert len(machine.builds) == 1 or not (machine.bin / "flock").exists()


def test_a_gpu_gets_a_cuda_build_even_after_a_cpu_one(machine):
    assert "cuda" not in (machine.environment() / "asked.yml").read_text()
    machine.install("nvidia-smi", "echo GPU 0")
    assert (machine.environment() / "asked.yml").read_text().endswith("\n  - pytorch=*=cuda*\n")


def test_a_cuda_build_made_on_a_login_node_serves_every_node(machine):
    machine.variables["CONDA_OVERRIDE_CUDA"] = "12.9"
    built = machine.environment()
    del machine.variables["CONDA_OVERRIDE_CUDA"]
    assert machine.environment() == built
    machine.install("nvidia-smi", "echo GPU 0")
    assert machine.environment() == built


def test_without_conda_a_venv_gets_detectron2_from_git(machine):
    (machine.bin / "micromamba").unlink()
    machine.install("venv-python", 'echo "$*" >>"$HOME/builds"')
    machine.install("python3", '[[ $2 == venv ]] && mkdir -p "$3/bin" && cp "$HOME/bin/venv-python" "$3/bin/python"')
    machine.run("python", "train_net.py")
    assert f"install {machine.checkout}[test]" in machine.builds[0]
    assert machine.builds[-2].endswith("--no-build-isolation git+https://github.com/facebookresearch/detectron2.git")
    assert machine.builds[-1] == "train_net.py"
