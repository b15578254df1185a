"""Run work that a request controls in a process of its own, where it can crash or be stopped.

One server process holds what all jobs need, and forks for each job. It is a guard against faults,
such as a library that overflows its stack. It is no guard against hostile code.
"""

import contextlib
import enum
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from jaxserve.errors import EngineError
from jaxserve.processes import start_module
from jaxserve.text.cancellation import wait_for

STACK_BYTES = 8 * 2**20
MEMORY_BYTES = 2**30


class Overrun(enum.Enum):
    """The limit or crash that ended a job."""

    TIME = enum.auto()
    STACK = enum.auto()
    MEMORY = enum.auto()
    PANIC = enum.auto()  # in Rust


class Sandbox:
    """Runs jobs in forked processes with limited time, memory and stack. It is thread-safe.

    Its server starts with the first job, and ends with this object.
    """

    def __init__(self, setup: Callable[[], Any]) -> None:
        """`setup` runs once in the server, and each job is called with its result."""
        self._setup = setup
        self._starting = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def run(self, job: bytes, seconds: float, niceness: int = 0) -> Any:
        """Run `job`, a pickled function, and return its result, its exception or an Overrun.

        `seconds` is processor time, so a busy machine refuses no more than an idle one.
        """
        connection, worker_end = Pipe()
        try:
            with connection:
                with worker_end:
                    socket.send_fds(self._control(), [b"."], [worker_end.fileno()])
                connection.send((job, seconds, niceness))
                wait_for(connection.poll)
                return connection.recv()
        except (OSError, EOFError) as error:
            raise EngineError("the process that checks grammars has ended") from error

    def _control(self) -> socket.socket:
        """The socket to the server, which is started if it is not running."""
        with self._starting:
            if self._server is None or self._server[0].poll() is not None:
                control, server_end = socket.socketpair()
                with server_end:
                    process = start_module(
                        __name__,
                        variables={"OPENBLAS_NUM_THREADS": "1"},  # a fork must find no threads
                        stdin=server_end,
                        stdout=subprocess.DEVNULL,
                        start_new_session=True,  # out of reach of a terminal's signals
                    )
                weakref.finalize(self, _end, process, control)
                with Connection(os.dup(control.fileno())) as connection:
                    connection.send(self._setup)
                self._server = process, control
            return self._server[1]


def _end(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


def serve() -> None:
    """The server's loop: fork for each job, whose connection arrives on standard input."""
    for number in (signal.SIGTERM, signal.SIGCHLD):  # it ends with its parent, after any drain
        signal.signal(number, signal.SIG_IGN)
    with Connection(os.dup(0)) as connection:
        shared = connection.recv()()
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if not os.fork():
                with contextlib.suppress(BaseException):  # the caller has left
                    control.close()
                    _supervise(connection, shared)
                os._exit(0)


def _supervise(connection: Connection, shared: Any) -> None:
    """Run one job in a child. Kill it if the caller leaves, and report the cause if it dies."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    arguments = connection, shared, *connection.recv()
    worker = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
    worker.start()
    if connection in wait([connection, worker.sentinel]):
        worker.kill()
    worker.join()
    if status := worker.exitcode:
        # Rust aborts when it cannot allocate, and the kernel kills.
        causes = {-signal.SIGPROF: Overrun.TIME, -signal.SIGSEGV: Overrun.STACK}
        connection.send(causes.get(status, Overrun.MEMORY))


def _work(connection: Connection, shared: Any, job: bytes, seconds: float, niceness: int) -> None:
    """Apply the limits to this process, run the job and send its result."""

    def answer() -> None:
        try:
            result = pickle.loads(job)(shared)
        except MemoryError:
            result = Overrun.MEMORY
        except RecursionError:
            result = Overrun.STACK
        except Exception as error:
            result = error
        except BaseException:
            result = Overrun.PANIC
        connection.send(result)
        os._exit(0)

    os.dup2(1, 2)  # hide stderr, since a library's crash message may quote the request
    os.nice(niceness)
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # the system's limit is lower
            resource.setrlimit(kind, (limit, limit))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    threading.stack_size(STACK_BYTES)  # whatever the shell's limit is
    (thread := threading.Thread(target=answer)).start()
    thread.join()
    sys.exit(1)


if __name__ == "__main__":
    from jaxserve.text.grammar import sandbox

    sandbox.serve()
