"""Running a test file as two gloo processes on loopback."""

import contextlib
import datetime
import os
import subprocess
import sys

import torch.distributed as dist


def run_on_two_processes(script, folder):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    workers = [
        subprocess.Popen([sys.executable, script, str(rank), folder / "store"], env=environment)
        for rank in range(2)
    ]
    assert [worker.wait() for worker in workers] == [0, 0]


@contextlib.contextmanager
def joined_group():
    """Within such a process. Gives its rank."""
    rank, patience = int(sys.argv[1]), datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", patience, world_size=2, rank=rank)
    yield rank
    dist.destroy_process_group()
