"""Worker processes that survive a scheduler's signals, but never their parent.

PyTorch's `DataLoader` does not fit: it stops workers with SIGTERM, which these must ignore until
the trainer has saved, and it stalls when ``/dev/shm`` is full. Results here travel through pipes.
"""

import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any

from .errors import UserError

# Ctrl-C, and what schedulers send before they end a job. Windows has no SIGUSR1.
STOP_SIGNALS = tuple(x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGUSR1"))


class WorkerPool:
    """Calls ``function`` in one of ``worker_count`` processes. Calls may come from many threads."""

    def __init__(
        self, function: Callable[[Any], Any], worker_count: int, initializer: Callable[[], None]
    ) -> None:
        self._idle_workers: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        processes: list[multiprocessing.Process] = []
        # Also runs at exit, before multiprocessing would wait for the workers.
        self.close = Finalize(self, _kill_processes, (processes,), exitpriority=0)
        for _ in range(worker_count):
            connection, worker_connection = multiprocessing.Pipe()
            arguments = (function, initializer, worker_connection)
            process = multiprocessing.Process(target=_serve_calls, args=arguments, daemon=True)
            process.start()
            worker_connection.close()  # so that the worker's death ends a blocked read
            processes.append(process)
            self._idle_workers.put((process, connection))

    def __call__(self, argument: Any) -> Any:
        """Return ``function(argument)``, or raise what it raised.

        Raises:
            ChildProcessError: if the worker has died.
        """
        process, connection = self._idle_workers.get()
        try:
            connection.send(argument)
            response = connection.recv_bytes()
        except (EOFError, OSError) as error:
            process.join(timeout=5)
            raise ChildProcessError(
                f"Data loader worker {process.pid} {describe_exit(process.exitcode)}. If memory "
                "ran out, lower DATALOADER.NUM_WORKERS or DATALOADER.DECODED_GB. Continue with "
                "--resume."
            ) from error
        finally:
            self._idle_workers.put((process, connection))
        result = pickle.loads(response)
        if isinstance(result, Exception):
            raise result
        return result


def describe_exit(exit_code: int | None) -> str:
    """Describe a process's exit code as a verb phrase, such as "was killed by SIGKILL"."""
    if exit_code is not None and exit_code < 0:
        return f"was killed by {signal.Signals(-exit_code).name}"
    return f"exited with status {exit_code}"


def exit_with_parent() -> None:
    """Make this child process exit as soon as its parent has, also after a SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _serve_calls(
    function: Callable[[Any], Any], initializer: Callable[[], None], connection: Any
) -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    exit_with_parent()
    initializer()
    with suppress(EOFError, OSError):  # the parent has closed the pipe
        while True:
            argument = connection.recv()
            try:
                # Plain pickle, since multiprocessing's would move tensors into /dev/shm.
                response = pickle.dumps(function(argument))
            except UserError as error:
                response = pickle.dumps(error)
            except Exception:
                message = f"Data loader worker {os.getpid()} failed:\n{traceback.format_exc()}"
                response = pickle.dumps(RuntimeError(message))
            connection.send_bytes(response)


def _kill_processes(processes: list[multiprocessing.Process]) -> None:
    for process in processes:
        process.kill()
        process.join()
