"""Starting a job's processes, or finding this one's place among those that torchrun or srun started."""

import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ismt.engine.stopping import StopRequest
from ismt.errors import INTERRUPTED_STATUS, UserError

# How long the other processes get to finish once one has ended.
GRACE_SECONDS = 20


class Place(NamedTuple):
    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    local_processes: int = 1
    url: str = ""


def launch(
    work: Callable[[Place], int], stop: StopRequest, per_machine: int, machines: int, machine: int, url: str
) -> int:
    """Call `work` in every process of this machine, and return the job's exit status."""
    if per_machine < 1 or not 0 <= machine < machines:
        raise UserError("--num-gpus must be at least 1, and --machine-rank less than --num-machines.")
    if per_machine * machines == 1:
        return work(given_place())
    if "LOCAL_RANK" in os.environ or (machines == 1 and slurm_tasks() > 1):
        raise UserError("torchrun or srun has started the processes already. Leave out --num-gpus.")
    if url == "auto":
        if machines > 1 and "SLURM_JOB_ID" not in os.environ:
            raise UserError("With --num-machines, pass --dist-url tcp://FIRST_MACHINE:PORT.")
        url = slurm_url() if machines > 1 else f"tcp://127.0.0.1:{free_port()}"
    places = [Place(machine * per_machine + i, machines * per_machine, i, per_machine, url) for i in range(per_machine)]
    return work(places[0]) if per_machine == 1 else supervise(work, places, stop)


def given_place() -> Place:
    variables = os.environ
    if "LOCAL_RANK" in variables and "WORLD_SIZE" in variables:
        numbers = [int(variables.get(name, 1)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        return Place._make([*numbers, "env://"])
    if slurm_tasks() > 1:
        per_node = -(-slurm_tasks() // int(variables.get("SLURM_STEP_NUM_NODES", 1)))
        return Place(
            int(variables["SLURM_PROCID"]), slurm_tasks(), int(variables["SLURM_LOCALID"]), per_node, slurm_url()
        )
    return Place()


def slurm_tasks() -> int:
    """The tasks that srun started. A batch script, or a command typed under `srun --pty`, runs alone."""
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def slurm_url() -> str:
    """The first node's address, and a port that differs between the jobs and steps on it."""
    variables = os.environ
    host = variables.get("MASTER_ADDR")
    if not host:
        nodes = variables.get("SLURM_STEP_NODELIST") or variables["SLURM_JOB_NODELIST"]
        first = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
        address = re.search(r"NodeAddr=(\S+)", subprocess.check_output(["scontrol", "show", "node", first], text=True))
        host = address[1] if address else first
    # Below Linux's range of temporary ports.
    port = 10000 + (int(variables["SLURM_JOB_ID"]) + 1009 * int(variables.get("SLURM_STEP_ID", 0))) % 20000
    return f"tcp://{host}:{variables.get('MASTER_PORT', port)}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def supervise(work: Callable[[Place], int], places: list[Place], stop: StopRequest) -> int:
    """Run a process for each place. If one fails, the others are not left waiting for it."""
    children = [
        multiprocessing.get_context("spawn").Process(target=child, args=(work, place, stop)) for place in places
    ]
    for process in children:
        process.start()
    stop.listen_to_keyboard()
    try:
        while running := [process.sentinel for process in children if process.exitcode is None]:
            if any(process.exitcode not in (None, 0, INTERRUPTED_STATUS) for process in children):
                break
            multiprocessing.connection.wait(running, timeout=1)
        deadline = time.monotonic() + GRACE_SECONDS
        for process in children:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in children]
    finally:
        for process in children:
            process.kill()
    if killed := [(rank, status) for rank, status in enumerate(statuses) if status and status < 0]:
        rank, status = killed[0]
        raise UserError(f"Process {rank} was killed by {signal.Signals(-status).name}. Use --resume to go on.")
    return next((status for status in statuses if status), 0)


def child(work: Callable[[Place], int], place: Place, stop: StopRequest) -> None:
    stop.listen()
    threading.Thread(target=follow_parent, daemon=True).start()
    raise SystemExit(work(place))


def follow_parent() -> None:
    """A process must not outlive a killed launcher, or it would hold the run's folder."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
