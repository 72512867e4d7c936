"""Progress on standard error, shown only for work that turns out to be long."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

DELAY = 3.0  # seconds
_hidden = ContextVar("hidden", default=False)


def progress_bar(description: str, total: int | None, **options: Any) -> Any:
    return tqdm(desc=description, total=total, delay=DELAY, mininterval=1, leave=False, **options)


@contextmanager
def clocks_hidden(hidden: bool) -> Iterator[None]:
    """A clock is drawn from the start of a terminal's line, over any text that is being printed there."""
    before = _hidden.set(hidden)
    try:
        yield
    finally:
        _hidden.reset(before)


@contextmanager
def elapsed(description: str) -> Iterator[None]:
    """Shows a clock during one long call, such as a compilation."""
    done, hidden = threading.Event(), _hidden.get()

    def tick() -> None:
        with progress_bar(description, None, bar_format="{desc}: {elapsed}", miniters=0, disable=hidden) as bar:
            while not done.wait(DELAY / 3):
                bar.update()

    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()
