"""Factories that wrap the same data or labels in each supported container type."""

import datetime
from importlib.util import find_spec

import numpy as np
import pandas as pd
import polars as pl
import xarray as xr
from scipy import sparse

try:
    import skbio
except ImportError:
    # The test dependency group installs scikit-bio on one platform only.
    skbio = None


def make_read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def make_unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape)


def create_polars_frame(x):
    return pl.DataFrame(x, orient="row")


DTYPES = ("float16", "float32", "longdouble", "int8", "uint8", "int64", "uint64", ">f8", ">i4")

# These take a 2-D float64 array of small integers.
TABLE_FACTORIES = {
    **{dtype: lambda x, dtype=dtype: x.astype(dtype) for dtype in DTYPES},
    "lists": np.ndarray.tolist,
    "objects": lambda x: x.astype(object),
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(np.repeat(x, 2, axis=0), 3, axis=1)[::2, ::3],
    "backwards": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": make_read_only,
    "unaligned": make_unaligned,
    "masked": lambda x: np.ma.masked_array(x, mask=False),
    "pandas": pd.DataFrame,
    "pandas-mixed": lambda x: pd.DataFrame(x).astype({0: "int16"}),
    "pandas-nullable": lambda x: pd.DataFrame(x).astype({0: "Int64", 1: "Float32"}),
    "polars": create_polars_frame,
    "polars-integers": lambda x: create_polars_frame(x).cast(pl.UInt8),
}
if find_spec("pyarrow"):
    TABLE_FACTORIES["pandas-arrow"] = lambda x: pd.DataFrame(x).astype("float64[pyarrow]")

# These take one column of zeros and ones.
COLUMN_FACTORIES = {
    "array": lambda v: v,
    "list": np.ndarray.tolist,
    "tuple": lambda v: tuple(v.tolist()),
    "strided": lambda v: np.repeat(v, 2)[::2],
    "bool": lambda v: v.astype(bool),
    "pandas": pd.Series,
    "pandas-boolean": lambda v: pd.Series(v.astype(bool), dtype="boolean"),
    "polars": pl.Series,
    "polars-boolean": lambda v: pl.Series(v.astype(bool)),
}


def insert_nan(x, row, column):
    x = x.copy()
    x[row, column] = np.nan
    return x


# These make one entry missing. The masked array keeps a valid number under its mask.
MISSING_VALUE_FACTORIES = {
    "nan": insert_nan,
    "masked": lambda x, *position: np.ma.masked_array(
        x.astype(int), np.isnan(insert_nan(x, *position))
    ),
    "pandas-nan": lambda x, *position: pd.DataFrame(insert_nan(x, *position)),
    "pandas-na": lambda x, *position: pd.DataFrame(insert_nan(x, *position)).astype("Int64"),
    "polars-null": lambda x, *position: (
        create_polars_frame(insert_nan(x, *position)).fill_nan(None).cast(pl.Int64)
    ),
}


def create_label_factory(*names, wrap=list):
    return lambda codes: wrap([names[code] for code in codes])


# These take a list of zeros and ones.
LABEL_FACTORIES = {
    "integers": np.array,
    "booleans": create_label_factory(False, True, wrap=np.array),
    "floats": create_label_factory(0.25, 0.5),
    "strings": create_label_factory("a", "z"),
    "string-array": create_label_factory("a", "z", wrap=np.array),
    "equal-as-text": create_label_factory(1, "1"),
    "equal-as-floats": create_label_factory(2**63, 2**63 + 1),
    "tuples": create_label_factory(("a", 1), ("a", 2)),
    "dates": create_label_factory(datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)),
    "pandas": create_label_factory("a", "z", wrap=pd.Series),
    "unused-category": create_label_factory(
        "a", "z", wrap=lambda v: pd.Categorical(v, ["a", "m", "z"])
    ),
    "polars": create_label_factory("a", "z", wrap=pl.Series),
    "polars-categorical": create_label_factory(
        "a", "z", wrap=lambda v: pl.Series(v, dtype=pl.Categorical)
    ),
}


def choose_option(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


def _convert_to_list(column):
    return [None if value != value else value for value in column.tolist()]


def _convert_to_lists(block):
    return {name: _convert_to_list(column) for name, column in block.items()}


def _convert_to_rows(block):
    return list(zip(*_convert_to_lists(block).values(), strict=True))


def _create_pandas_frame(block, numeric_dtype, text_dtype):
    dtypes = {
        name: text_dtype if column.dtype == object else numeric_dtype
        for name, column in block.items()
    }
    return pd.DataFrame(block).astype(dtypes)


def _name_columns(x):
    return {f"c{k}": column for k, column in enumerate(x.T)}


# These take a dict of columns, which are floats or text.
FRAME_FACTORIES = {
    "lists": _convert_to_lists,
    "rows": lambda block: list(map(list, _convert_to_rows(block))),
    "records": lambda block: [
        dict(zip(block, row, strict=True)) for row in _convert_to_rows(block)
    ],
    "objects": lambda block: np.array(_convert_to_rows(block), object),
    "pandas": pd.DataFrame,
    "pandas-nullable": lambda block: _create_pandas_frame(block, "Float64", "string"),
    "pandas-categorical": lambda block: _create_pandas_frame(block, float, "category"),
    "polars": lambda block: pl.DataFrame(_convert_to_lists(block)),
    "polars-categorical": lambda block: FRAME_FACTORIES["polars"](block).cast(
        {pl.String: pl.Categorical}
    ),
    "polars-struct": lambda block: FRAME_FACTORIES["polars"](block).to_struct(),
}

# These take a 2-D array of floats.
ARRAY_FACTORIES = {
    **{
        name: TABLE_FACTORIES[name]
        for name in ("fortran", "strided", "backwards", "unaligned", ">f8")
    },
    "masked": lambda x: np.ma.masked_array(np.where(np.isnan(x), 1, x), np.isnan(x)),
    "structured": lambda x: np.rec.fromarrays(x.T, names=list(_name_columns(x))),
    "xarray": xr.DataArray,
    "vectors": lambda x: pd.Series(list(x)),
    "polars-vectors": pl.Series,
}
SPARSE_TYPES = {
    cls.__name__: cls for cls in (sparse.csr_matrix, sparse.csc_array, sparse.coo_array)
}


def _map_codes(codes, label):
    return [None if code < 0 else label(code) for code in codes.tolist()]


def _format_labels(codes):
    return _map_codes(codes, "g{}".format)


# These take codes, of which -1 is missing.
NULLABLE_LABEL_FACTORIES = {
    "words": _format_labels,
    "floats": lambda codes: np.where(codes < 0, np.nan, codes / 8),
    "masked": lambda codes: np.ma.masked_less(codes, 0),
    "dates": lambda codes: _map_codes(
        codes, lambda code: datetime.date(2020, 1, 1) + datetime.timedelta(code)
    ),
    "tuples": lambda codes: _map_codes(codes, lambda code: divmod(code, 2)),
    "pandas": lambda codes: pd.Series(_format_labels(codes)),
    "pandas-big": lambda codes: pd.array(_map_codes(codes, (2**60).__add__), "Int64"),
    "categorical": lambda codes: pd.Categorical(_format_labels(codes)),
    "two-columns": lambda codes: pd.DataFrame({"a": codes % 2, "b": _format_labels(codes // 2)}),
    "polars": lambda codes: pl.Series(_format_labels(codes)),
    "polars-big": lambda codes: pl.Series(_map_codes(codes, (2**60).__add__)),
    "polars-categorical": lambda codes: pl.Series(_format_labels(codes), dtype=pl.Categorical),
}

if find_spec("pyarrow"):
    import pyarrow as pa

    def _split_chunks(table):
        return pa.concat_tables([table[:1], table[1:]])

    FRAME_FACTORIES["arrow"] = lambda block: _split_chunks(pa.table(_convert_to_lists(block)))
    FRAME_FACTORIES["arrow-dictionary"] = lambda block: pa.table(
        FRAME_FACTORIES["pandas-categorical"](block)
    )
    FRAME_FACTORIES["pandas-arrow"] = lambda block: _create_pandas_frame(
        block, "float64[pyarrow]", "string[pyarrow]"
    )
    NULLABLE_LABEL_FACTORIES["arrow"] = lambda codes: _split_chunks(
        pa.table({"a": _format_labels(codes)})
    )["a"]
    NULLABLE_LABEL_FACTORIES["arrow-dictionary"] = lambda codes: pa.array(
        _format_labels(codes)
    ).dictionary_encode()


def wrap_block(rng, block, *, is_data=True):
    """A block is a 2-D array, or a dict of columns. Covariates are never sparse or integers."""
    if isinstance(block, dict):
        return choose_option(rng, FRAME_FACTORIES.values())(block)
    if is_data and np.isin(block, range(100)).all() and rng.random() < 0.3:
        block = block.astype(choose_option(rng, ["u1", "i4", "i8", "f4"]))
        return choose_option(rng, [np.asarray, pd.DataFrame, *SPARSE_TYPES.values()])(block)
    if rng.random() < 0.5:
        return choose_option(rng, FRAME_FACTORIES.values())(_name_columns(block))
    return choose_option(
        rng, [*ARRAY_FACTORIES.values(), *(SPARSE_TYPES.values() if is_data else ())]
    )(block)


def wrap_labels(rng, codes):
    return choose_option(rng, NULLABLE_LABEL_FACTORIES.values())(codes)
