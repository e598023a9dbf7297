"""Handling SIGINT, and the SIGTERM or SIGUSR1 that job schedulers send."""

import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from ..utils.errors import UserError
from ..utils.workers import STOP_SIGNALS

Main = Callable[[Namespace], None]


def run_with_error_handling(main: Main, args: Namespace) -> None:
    """Call ``main(args)``, and exit without a traceback on an error that the user can correct."""
    try:
        main(args)
    except (OSError, UserError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in ("detectron2", "timm"):
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def exit_with_signal(signal_number: int) -> NoReturn:
    """Exit with the status that a shell reports for the signal, so that `train && next` stops."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)


def exit_without_unwinding(signal_number: int) -> NoReturn:
    """For work that leaves nothing to clean up.

    An exception that a handler raises inside a C extension's import can abort the process.
    """
    os._exit(128 + signal_number)


@contextmanager
def handle_stop_signals(action: Callable[[int], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # which alone gets signals
            for number in STOP_SIGNALS:
                previous = signal.signal(number, lambda received, _: action(received))
                stack.callback(signal.signal, number, previous)
        yield


class StopRequest(ExitStack):
    """While entered, records a stop signal, so that the loop can save after its iteration."""

    signal_number = 0

    def __enter__(self) -> "StopRequest":
        self.enter_context(handle_stop_signals(self._record_signal))
        return self

    def is_set(self) -> bool:
        return bool(self.signal_number)

    @contextmanager
    def exit_immediately(self) -> Iterator[None]:
        """Exit on a signal without saving, during long work that follows a checkpoint."""
        with handle_stop_signals(exit_with_signal):
            if self.signal_number:
                exit_with_signal(self.signal_number)
            yield

    def _record_signal(self, signal_number: int) -> None:
        self.signal_number = signal_number
