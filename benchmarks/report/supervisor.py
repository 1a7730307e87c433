"""Run cases side by side, in processes of their own, so that a crash or a hang costs one case.

Compiling takes most of the time, and uses every core. When a case is ready to be timed, it asks
for a turn, during which all other processes are stopped.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import connection

from benchmarks.isolation import ALLOCATOR
from benchmarks.report.worker import Outcome, Status

# The longest that one case may hold up all others.
TURN_SECONDS = 40
# Each error costs a new process. After so many, a part leaves the time to the others.
MOST_ERRORS = 24
_ENVIRONMENT = ALLOCATOR | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


@dataclass(frozen=True, eq=False)
class Case:
    part: str
    name: str
    run: Callable[[], object]
    """It travels by pickle, as does its result."""
    seconds: float
    """Its limit, not counting the time that it is stopped or waits for its turn."""
    shares_process: bool = False
    """With other such cases. Otherwise it gets a new one."""
    may_be_stopped: bool = True
    """Otherwise turns wait for its end."""

    def __str__(self) -> str:
        return f"{self.part}/{self.name}"


Recorder = Callable[[Case, Outcome, float, str], None]
"""Takes a case, its outcome, its seconds and what it printed."""


def run(
    cases: Sequence[Case], record: Recorder, jobs: int, end: float, patience: float = 1
) -> None:
    """Start the cases in order, until `time.monotonic()` reaches `end`. Each is recorded once.

    `patience` multiplies the limits of cases and of turns.
    """
    supervisor = _Supervisor(cases, record, patience)
    try:
        while supervisor.has_work and time.monotonic() < end:
            supervisor.start_cases(max(jobs, 1))
            supervisor.listen()
    finally:
        supervisor.stop()


class _Worker:
    def __init__(self) -> None:
        self.pipe, theirs = connection.Pipe()
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        code = "from benchmarks.report.worker import serve; serve()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-c", code, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # So that signals also reach the compilers that it starts.
                process_group=0,
            )

    def start(self, case: Case) -> None:
        self.case, self.seconds = case, 0.0
        self.send(case.run)

    def send(self, message: object) -> None:
        # If the process has died, the next wait will tell.
        with contextlib.suppress(OSError):
            self.pipe.send(message)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def abort(self) -> None:
        """Have it print where each of its threads is."""
        self.signal(signal.SIGCONT)
        self.process.send_signal(signal.SIGABRT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)

    def take_output(self) -> str:
        self._output.seek(0)
        text = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        return text

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        # It holds on to the GPU until it is gone. A driver that hangs could keep it forever.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self.pipe.close()
        self._output.close()


class _Supervisor:
    def __init__(self, cases: Sequence[Case], record: Recorder, patience: float) -> None:
        self._pending, self._record, self._patience = deque(cases), record, patience
        self._workers: list[_Worker] = []
        self._waiting: deque[_Worker] = deque()
        self._alone: _Worker | None = None
        self._turn_ends = 0.0
        self._errors: Counter[str] = Counter()

    @property
    def has_work(self) -> bool:
        return bool(self._pending or self._workers)

    def start_cases(self, jobs: int) -> None:
        if not self._alone and self._waiting and all(x.case.may_be_stopped for x in self._workers):
            self._begin_turn(self._waiting.popleft())
        # Those that wait need no core, but they hold memory.
        most = jobs + min(len(self._waiting), jobs)
        while not self._alone and self._pending and len(self._workers) < most:
            self._workers.append(worker := _Worker())
            worker.start(self._pending.popleft())

    def listen(self) -> None:
        running = (
            [self._alone] if self._alone else [x for x in self._workers if x not in self._waiting]
        )
        before = time.monotonic()
        ready = connection.wait([worker.pipe for worker in running], timeout=0.1)
        now = time.monotonic()
        for worker in running:
            worker.seconds += now - before
            is_late = worker.seconds > worker.case.seconds * self._patience
            if worker.pipe in ready:
                self._receive(worker)
            elif is_late or (worker is self._alone and now > self._turn_ends):
                worker.abort()
                self._finish(worker, Outcome(Status.ERROR, "it did not end within its limit"))

    def stop(self) -> None:
        # All at once, since each takes a while to go.
        for worker in self._workers:
            worker.signal(signal.SIGKILL)
        late = Outcome(Status.SKIPPED, "the time ran out")
        for worker in self._workers:
            self._record(worker.case, late, worker.seconds, worker.take_output())
        for case in self._pending:
            self._record(case, late, 0, "")
        for worker in self._workers:
            worker.close()

    def _receive(self, worker: _Worker) -> None:
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            worker.abort()
            reason = f"its process ended with status {worker.process.returncode}"
            message = Outcome(Status.ERROR, reason)
        if message is None:
            self._waiting.append(worker)
        else:
            self._finish(worker, message)

    def _begin_turn(self, worker: _Worker) -> None:
        for other in self._workers:
            if other is not worker:
                other.signal(signal.SIGSTOP)
        self._alone, self._turn_ends = worker, time.monotonic() + TURN_SECONDS * self._patience
        worker.send(None)

    def _end_turn(self) -> None:
        self._alone = None
        for worker in self._workers:
            worker.signal(signal.SIGCONT)

    def _finish(self, worker: _Worker, outcome: Outcome) -> None:
        case = worker.case
        if worker is self._alone:
            self._end_turn()
        self._record(case, outcome, worker.seconds, worker.take_output())
        if outcome.status is Status.ERROR:
            self._count_error(case.part)
        elif case.shares_process and self._pending and self._pending[0].shares_process:
            worker.start(self._pending.popleft())
            return
        self._workers.remove(worker)
        worker.close()

    def _count_error(self, part: str) -> None:
        self._errors[part] += 1
        if self._errors[part] == MOST_ERRORS:
            given_up = Outcome(Status.SKIPPED, f"its part had {MOST_ERRORS} errors")
            for case in [case for case in self._pending if case.part == part]:
                self._pending.remove(case)
                self._record(case, given_up, 0, "")
