"""A progress bar on standard error, for terminals and notebooks."""

from __future__ import annotations

import sys
import threading
import time

from stillvox._types import Progress

_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 1.0
_WIDTH = 30


class ProgressBar:
    """Shows only if the work is long. It has a thread, as one tile may take a CPU many seconds."""

    def __init__(self) -> None:
        self._fraction = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __call__(self, progress: Progress) -> None:
        self._fraction = progress.fraction

    def __enter__(self) -> ProgressBar:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _show(self) -> None:
        start = time.monotonic()

        def draw(end: str) -> None:
            bar, seconds = "#" * int(_WIDTH * self._fraction), time.monotonic() - start
            line = f"\rdenoising [{bar:{_WIDTH}}] {self._fraction:4.0%} {seconds:.0f} s"
            print(line, end=end, file=sys.stderr, flush=True)

        if self._done.wait(_DELAY_SECONDS):
            return
        while not self._done.is_set():
            draw("")
            self._done.wait(_REDRAW_SECONDS)
        draw("\n")
