"""Ctrl-C, SIGTERM and a closed terminal (SIGHUP) all ask a command to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]


def stop_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []  # Python lets only the main thread handle signals
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and `nohup` ignores it precisely so that the run goes on.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


@contextmanager
def handling(handler: Handler) -> Iterator[None]:
    # A handler that was set from C reads as None, and could not be put back.
    numbers = [number for number in stop_signals() if signal.getsignal(number) is not None]
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)


def interruptible() -> AbstractContextManager[None]:
    """Every stop signal raises KeyboardInterrupt, so that half-written files are cleared away."""
    return handling(signal.default_int_handler)


def ignoring_signals() -> AbstractContextManager[None]:
    """For the last save of a run, which is about to stop anyway."""
    return handling(lambda number, frame: None)


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yields the signals so far, so that a step can finish first. A second Ctrl-C stops at once."""
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    with handling(handle):
        yield received


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals wait until this block ends, however many there are."""
    waiting: list[int] = []
    try:
        with handling(lambda number, frame: waiting.append(number)):
            yield
    finally:
        for number in waiting:
            signal.raise_signal(number)
