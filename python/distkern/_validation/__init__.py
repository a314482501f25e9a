"""Converts and validates arguments, from any container to the arrays that the extension reads.

`ArgumentReader` reads the arguments of one call. Plain arrays and lists take `fast_path`. For the
others, `containers` builds a `Table`, which `encoding` converts to floats and `factorization` to
codes.
"""

from .arguments import ArgumentReader, Variables
from .fast_path import is_sparse
from .keys import find_label

__all__ = ["ArgumentReader", "Variables", "find_label", "is_sparse"]
