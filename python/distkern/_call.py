"""Calls the extension with label keywords encoded, a random stream and a progress bar."""

import warnings
from collections.abc import Callable, Mapping
from math import isqrt
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from ._keywords import LABEL_KEYWORDS
from ._progress import Progress, ProgressCallback
from ._types import Options
from ._validation import ArgumentReader

_Fields = TypeVar("_Fields")

CallContext: TypeAlias = tuple[Options, ProgressCallback]
# A result's fields, the minimum attainable p-value, and the final PCG64 state if one was passed.
# The tests of a screen each stop at a different state, so "jump" advances past all of them.
TestOutput: TypeAlias = tuple[_Fields, float, tuple[int, int, bool, int] | Literal["jump"] | None]

# About 2^80 sqrt(2): more steps than any screen consumes, and far fewer than the 2^127 of `jumped`,
# so streams do not overlap. A power of two would leave the low bits of the state unchanged.
_JUMP_STEPS = isqrt(2 << 160) | 1


def run_test(
    test: Callable[[CallContext], TestOutput[_Fields]],
    keywords: Mapping[str, Any],
    reader: ArgumentReader,
) -> _Fields:
    """`reader` has read the other arguments whose rows are paired."""
    options = dict(keywords)
    for name in LABEL_KEYWORDS:
        if name in options:
            options[name] = reader.read_codes(options[name], name)
    with Progress(options.pop("progress", None)) as report:
        fields, min_pvalue, _ = _run_with_rng(
            options.get("rng"), lambda rng: test((options | {"rng": rng}, report))
        )
    if min_pvalue > 0.05 and fields["n_clusters"]:
        warnings.warn(
            f"{fields['n_clusters']} clusters are too few for this design: its minimum p-value is "
            f"{min_pvalue:.3g}, so 0.05 is unattainable for any number of rows",
            stacklevel=4,
        )
    return fields  # type: ignore[no-any-return]


def _run_with_rng(rng: Any, run: Callable[[Any], TestOutput[Any]]) -> TestOutput[Any]:
    """Calls `run` with a seed or a PCG64 state, and advances `rng` past the values consumed."""
    is_integer = isinstance(rng, int | np.integer)
    if rng is None or (is_integer and 0 <= int(rng) < 2**128):
        return run(rng if rng is None else int(rng))
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be something that default_rng takes: {error}") from None
    if type(generator.bit_generator) is np.random.PCG64:
        output = _run_with_pcg64(generator.bit_generator, run)
    else:
        output = run(int.from_bytes(generator.bytes(16), "little"))
    output[0]["seed"] = int(rng) if is_integer else None
    return output


def _run_with_pcg64(
    bit_generator: "np.random.PCG64", run: Callable[[Any], TestOutput[Any]]
) -> TestOutput[Any]:
    # The lock serializes threads that share a generator, as in NumPy.
    with bit_generator.lock:
        initial = bit_generator.state
        position = initial["state"]["state"], initial["state"]["inc"]
        output = run((*position, bool(initial["has_uint32"]), initial["uinteger"]))
        final_state = output[2]
        if final_state == "jump":
            bit_generator.advance(_JUMP_STEPS)
        elif final_state is not None:
            state, increment, has_uint32, uinteger = final_state
            bit_generator.state = {
                "bit_generator": "PCG64",
                "state": {"state": state, "inc": increment},
                "has_uint32": int(has_uint32),
                "uinteger": uinteger,
            }
    return output
