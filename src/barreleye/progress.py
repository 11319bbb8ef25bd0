"""Log messages and progress bars, both written to standard error."""

import logging
import sys
from contextlib import nullcontext
from typing import Any

from tqdm import tqdm

log = logging.getLogger("barreleye")


class _ProgressBar(tqdm):
    monitor_interval = 0  # disables tqdm's monitor thread, since every update may redraw


class _LogProgressBar(_ProgressBar):
    """A progress bar for log files, which prints a new line instead of redrawing."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            print(self, file=sys.stderr, flush=True)
        return False


def create_progress_bar(description: str, total: float | None, **options: Any) -> tqdm:
    """Return a progress bar with an ETA; if stderr is not a terminal, it prints every 30 s.

    `total` is the number of frames, or None if unknown. `options` are passed to tqdm.
    """
    is_terminal = sys.stderr.isatty()
    return (_ProgressBar if is_terminal else _LogProgressBar)(
        desc=description,
        total=total,
        disable=not log.isEnabledFor(logging.INFO),
        delay=0.5 if is_terminal else 30,
        mininterval=0.2 if is_terminal else 30,
        miniters=1,
        leave=False,
        dynamic_ncols=True,
        **{"unit": " frames", **options},
    )


def print_message(message: str) -> None:
    """Print `message` to standard error, above any active progress bar."""
    with tqdm.external_write_mode(sys.stderr) if sys.stderr.isatty() else nullcontext():
        print(message, file=sys.stderr, flush=True)
