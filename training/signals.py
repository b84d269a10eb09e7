"""Deferring Ctrl-C and SIGTERM until the run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Stop:
    signal: int = 0  # the signal received, or 0


@contextmanager
def deferred_stop() -> Iterator[Stop]:
    """Inside the block a signal is only recorded. It ends the program when the block exits.

    A second Ctrl-C does not wait. A second SIGTERM does: a scheduler and a launcher each send one.
    """
    stop = Stop()

    def record(number: int, _: object) -> None:
        if stop.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = number

    earlier = {}
    if threading.current_thread() is threading.main_thread():  # no other may handle signals
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                earlier[number] = signal.signal(number, record)
    try:
        yield stop
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if stop.signal:
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal)
