"""A progress bar that is created lazily, so that short calls have no overhead."""

import sys
import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

# Takes the unit, the completed count and the total count, which is 0 during preparation.
ProgressCallback: TypeAlias = Callable[[str, int, int], None]

DISPLAY_DELAY_SECONDS = 2.0


def ignore_progress(unit: str, completed: int, total: int) -> None:
    """A `ProgressCallback` that does nothing."""


class Progress:
    def __init__(self, is_enabled: bool | None) -> None:
        if is_enabled is not None and not isinstance(is_enabled, bool):
            raise TypeError(f"progress must be True, False or None, not {is_enabled!r}")
        self._is_enabled = is_enabled
        self._show_time = time.monotonic() + DISPLAY_DELAY_SECONDS
        self._bar: Any = None
        self._stage: tuple[str, int | None] | None = None

    def __enter__(self) -> ProgressCallback:
        self.report_progress("resamples", 0, 0)
        return self.report_progress

    def __exit__(self, *exception: object) -> None:
        self._close_bar()

    def report_progress(self, unit: str, completed: int, total: int) -> None:
        if self._is_enabled is None and time.monotonic() >= self._show_time:
            self._is_enabled = _is_interactive()
        if not self._is_enabled:
            return
        stage = (unit, total) if total else ("preparing", None)
        if stage != self._stage or completed < self._bar.n:
            tqdm = _import_tqdm()
            self._close_bar()
            self._stage = stage
            self._bar = tqdm(
                desc=stage[0], total=stage[1], initial=completed, leave=False, miniters=0
            )
        self._bar.update(completed - self._bar.n)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()


@cache
def _import_tqdm() -> Any:
    from tqdm import TqdmWarning

    # A notebook without ipywidgets gets a text bar, which needs no warning.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm
    return tqdm


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
