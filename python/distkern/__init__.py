"""Distance and kernel hypothesis tests, with p-values that can be trusted.

- `distkern.independence`: are these variables independent?
- `distkern.equality`: do these groups share one distribution?
- `distkern.screen`: thousands of such tests in one call.
"""

from . import equality, independence, results, screen
from ._core import VERSION, instruction_sets

__all__ = ["equality", "independence", "instruction_sets", "results", "screen"]
__version__: str = VERSION
