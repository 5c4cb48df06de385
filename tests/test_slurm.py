"""scripts/slurm/ on a real Slurm: the private two-node one that .ci/with-slurm starts, never a site's own."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from ismt.cli.main import main
from ismt.storage.run_folder import RunFolder

pytestmark = pytest.mark.skipif(
    "ISMT_TEST_SLURM" not in os.environ, reason="no test Slurm is running: use `.ci/with-slurm scripts/run.sh pytest`"
)

SCRIPTS = Path(__file__).parents[1] / "scripts/slurm"
QUICKSTART = ("--config-file", "quickstart.yaml")
# A rank that only waits, for tests of the job script's own decisions. It needs no time to start.
IDLE_RANK = """
import os, signal, sys, time
if sys.orig_argv[1:4] == ["-P", "-m", "ismt.cli.main"]:
    {setup}
    os.write(1, f"rank {{os.getpid()}} is up\\n".encode())
    time.sleep(60)
"""
SAVES = "for number in (signal.SIGUSR1, signal.SIGTERM): signal.signal(number, lambda *_: os._exit(75))"


def slurm(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, [path.read_text() for path in Path().glob("slurm-*.out")]
        time.sleep(0.1)


class Job:
    def __init__(self, script, options, *arguments):
        self.id = slurm("sbatch", "--parsable", *options.split(), SCRIPTS / script, *arguments)

    @property
    def log(self):
        return "".join(path.read_text() for path in Path().glob(f"slurm-{self.id}*.out"))

    def field(self, name):
        return re.findall(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", self.id))

    def await_log(self, text, times=1):
        until(lambda: self.log.count(text) >= times or not slurm("squeue", "--noheader", "--jobs", self.id))
        assert self.log.count(text) >= times, self.log

    def settle(self):
        """Wait until the job has ended or is back in the queue, and return its states."""
        until(lambda: self.log and not {"RUNNING", "COMPLETING"} & {*self.field("JobState")})
        return self.field("JobState")

    def finish(self):
        until(lambda: not slurm("squeue", "--noheader", "--jobs", self.id))
        return self.field("JobState")

    def warn(self):
        """What --signal=B:USR1 does before the time limit."""
        slurm("scancel", "--batch", "--signal=USR1", self.id)


@pytest.fixture(autouse=True)
def own_folder_and_empty_queue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    slurm("scancel", "--user=root")
    until(lambda: not slurm("squeue", "--noheader"))


@pytest.fixture
def idle_job(tmp_path, monkeypatch):
    def submit(setup=SAVES):
        (tmp_path / "sitecustomize.py").write_text(IDLE_RANK.format(setup=setup))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        job = Job("train.sbatch", "--nodes=2 --cpus-per-task=2")
        job.await_log("is up", 2)
        return job

    return submit


def test_two_nodes_save_requeue_finish_and_evaluate():
    output = "my run; $(touch injected) *"
    short = ("SOLVER.MAX_ITER", "20", "ISMT.BURN_IN_ITERS", "16")
    job = Job("train.sbatch", "--nodes=2", *QUICKSTART, "--output", output, *short)
    job.await_log("with 2 processes")
    job.warn()
    assert job.settle() == ["PENDING"], job.log
    saved = RunFolder(output).steps()[0]
    assert 0 < saved < 20
    # Not "now": a node refuses a job in the second in which it ended it.
    slurm("scontrol", "update", f"job={job.id}", "StartTime=now+2")
    assert job.finish() == ["COMPLETED"], job.log
    assert f"Resuming from {RunFolder(output).checkpoint(saved)}" in job.log
    final = json.loads(Path(output, "results.json").read_text())["final"]
    assert final["iteration"] == 20
    assert not Path("injected").exists()

    job = Job("eval.sbatch", "--nodes=2", "--output", output)
    assert job.finish() == ["COMPLETED"], job.log
    assert json.loads(Path(output, "eval-1/results.json").read_text())["final"]["AP"] == pytest.approx(final["AP"])


def test_an_array_whose_jobs_share_a_node_makes_a_table(monkeypatch, capsys):
    monkeypatch.setenv("PERCENTS", "50")
    monkeypatch.setenv("FOLDS", "1,2")
    Path("50.yaml").write_text(
        f"_BASE_: {SCRIPTS.parents[1]}/configs/quickstart.yaml\nSOLVER: {{MAX_ITER: 2}}\nISMT: {{BURN_IN_ITERS: 2}}"
    )
    job = Job("array.sbatch", "--array=0-2 --nodes=2", "{percent}.yaml", "table", "ISMT.NAME", "tiny")
    assert job.finish() == ["COMPLETED"] * 3, job.log
    runs = sorted(map(str, Path().glob("table/*")))
    assert runs == ["table/50pct_fold1", "table/50pct_fold2"]
    assert main(["report", "--table", *runs]) == 0
    assert re.search(r"\| 50% .*\| tiny +\| [\d.]+ ± [\d.]+ \(2 folds\)", capsys.readouterr().out, re.DOTALL)


def test_a_warning_before_the_ranks_listen_requeues(idle_job):
    job = idle_job(setup="pass")
    job.warn()
    assert job.settle() == ["PENDING"], job.log


def test_preemption_requeues_even_where_slurm_would_cancel(idle_job):
    job = idle_job()
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--cpus-per-task=2", "--wrap=true")
    assert job.settle() == ["PENDING"], job.log


@pytest.mark.parametrize("preempted", [False, True], ids=["after the ranks have ended", "while they save"])
def test_a_sigterm_that_catches_scontrol_at_work_does_not_lose_the_job(idle_job, tmp_path, monkeypatch, preempted):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\n[ "$SLURM_JOB_ID" ] && [ -e up ] && kill $$\nexec {shutil.which("scontrol")} "$@"')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    job = idle_job(setup=SAVES.replace("os._exit(75)", "(time.sleep(2), os._exit(75))"))
    Path("up").touch()
    if preempted:
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--cpus-per-task=2", "--wrap=true")
    else:
        job.warn()
    assert job.settle() == ["PENDING"], job.log


def test_scancel_does_not_requeue_even_after_a_warning(idle_job):
    job = idle_job(setup="signal.signal(signal.SIGUSR1, lambda *_: print('saving', flush=True))")
    job.warn()
    job.await_log("saving", 2)
    slurm("scancel", job.id)
    assert job.settle() == ["CANCELLED"], job.log


def test_requeueing_has_a_limit(idle_job, monkeypatch):
    monkeypatch.setenv("ISMT_MAX_REQUEUES", "0")
    job = idle_job()
    job.warn()
    assert job.settle() == ["FAILED"], job.log
    assert "Not requeueing" in job.log


def test_a_dead_rank_ends_the_job_for_good(idle_job):
    job = idle_job()
    os.kill(int(re.findall(r"rank (\d+)", job.log)[0]), signal.SIGKILL)
    assert job.settle() == ["FAILED"], job.log
    assert "Killed" in job.log.partition("First task exited")[2]
