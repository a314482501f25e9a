from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, final, type_check_only

from ._call import CallContext, TestOutput
from ._parallel import Settings, Workload
from ._progress import ProgressCallback
from ._types import Array, Fields, Measure, Method, Options
from ._validation import Variables
from ._validation.regressor import FitPredict

__all__ = [
    "REST",
    "VERSION",
    "Reference",
    "ball_divergence",
    "compute_pvalue_interval",
    "conditional_hsic",
    "dhsic",
    "distance_correlation",
    "distance_covariance",
    "distance_multivariance",
    "energy_distance",
    "hsic",
    "instruction_sets",
    "list_all_pairs",
    "list_capabilities",
    "list_column_group_pairs",
    "list_screen_tests",
    "mmd",
    "partial_distance_covariance",
    "permanova",
    "plan_screen_tasks",
    "run_screen_rounds",
    "run_screen_tests",
]

_Blocks: TypeAlias = Sequence[tuple[Array, Measure]]
_Samples: TypeAlias = tuple[Sequence[Array], Array | None, Measure, Variables | None]

REST: int
VERSION: str

# The fields that each test returns. mypy checks them against the constructors of `results`.
@type_check_only
class OutcomeFields(TypedDict):
    statistic: float
    pvalue: float
    pvalue_is_bound: bool
    effect_corrected: float
    effect_interval: tuple[float, float] | None
    zscore: float
    n: int
    n_clusters: int | None
    calibration: Method | None
    n_resamples: int
    exceedances: int
    stopped: bool
    mcse: float | None
    undecidable: int
    pvalue_conservative: float
    statistic_error: float
    null_distribution: Array
    seed: int | None

@type_check_only
class ConditionalFields(OutcomeFields):
    determined: tuple[bool, bool]

@type_check_only
class IndependenceFields(OutcomeFields):
    row_order: Array | None
    block_order: tuple[int, ...] | None
    canonical: Literal["metric", "coordinate"] | None
    lag: int | None
    by_lag: Array | None

@type_check_only
class DcovFields(IndependenceFields):
    dcov: float
    dcor: float
    dvar_x: float
    dvar_y: float
    dcor2_unbiased: float

@type_check_only
class PdcovFields(IndependenceFields):
    pdcov: float
    pdcor: float

@type_check_only
class HsicFields(IndependenceFields):
    bandwidths: tuple[float, ...]

@type_check_only
class EqualityFields(OutcomeFields):
    # Group codes, which the caller replaces by labels.
    labels: tuple[Any, ...]
    sizes: tuple[int, ...]

@type_check_only
class EnergyFields(EqualityFields):
    energy: Array
    energy_unbiased: Array
    mean_distances: Array
    energy_error: Array
    witness: Array | None

@type_check_only
class BallFields(EqualityFields):
    divergence: Array

@type_check_only
class MmdFields(EqualityFields):
    bandwidths: tuple[float, ...]
    witness: Array

@type_check_only
class PermanovaFields(EqualityFields):
    robust_statistic: float
    sum_of_squares: float
    r_squared: float
    df: tuple[int, int]

def instruction_sets() -> list[str]: ...
def list_capabilities() -> list[tuple[str, list[str]]]: ...
def compute_pvalue_interval(
    exceedances: int, n_resamples: int, stopped: bool
) -> tuple[float, float] | None: ...
def distance_correlation(blocks: _Blocks, call: CallContext) -> float: ...
def distance_covariance(blocks: _Blocks, call: CallContext) -> TestOutput[DcovFields]: ...
def partial_distance_covariance(blocks: _Blocks, call: CallContext) -> TestOutput[PdcovFields]: ...
def hsic(blocks: _Blocks, call: CallContext) -> TestOutput[HsicFields]: ...
def dhsic(blocks: _Blocks, call: CallContext) -> TestOutput[HsicFields]: ...
def distance_multivariance(
    blocks: _Blocks, call: CallContext
) -> TestOutput[IndependenceFields]: ...
def conditional_hsic(
    blocks: Sequence[Variables], regressor: FitPredict | None, call: CallContext
) -> TestOutput[ConditionalFields]: ...
def energy_distance(samples: _Samples, call: CallContext) -> TestOutput[EnergyFields]: ...
def ball_divergence(samples: _Samples, call: CallContext) -> TestOutput[BallFields]: ...
def mmd(samples: _Samples, call: CallContext) -> TestOutput[MmdFields]: ...
def permanova(samples: _Samples, call: CallContext) -> TestOutput[PermanovaFields]: ...
def list_all_pairs(count: int, keywords: Options) -> Array: ...
def list_column_group_pairs(
    columns: int, groups: int, control: int, keywords: Options
) -> Array: ...
def plan_screen_tasks(
    workload: Workload, tests: Array, settings: Settings, is_distributed: bool
) -> tuple[list[tuple[Array, Array, Array]], int, tuple[int, int] | None]: ...
def list_screen_tests(is_equality: bool) -> list[str]: ...
def run_screen_tests(
    workload: Workload,
    tests: Array,
    previous_counts: Array,
    settings: Settings,
    progress: ProgressCallback,
) -> Fields: ...
def run_screen_rounds(
    tests: Array, settings: Settings, run_round: Callable[[Array, Array, Options], Fields]
) -> Fields: ...

@final
class Reference:
    def __new__(
        cls, is_mmd: bool, rows: tuple[Array, Measure], saved_sums: Array | None, call: CallContext
    ) -> Reference: ...
    # `MmdFields` or `EnergyFields`, depending on `is_mmd`.
    def test_batch(self, batch: Array, call: CallContext) -> TestOutput[Any]: ...
    def get_bandwidth(self) -> float | frozenset[float] | None: ...
    def copy_rows_and_sums(self) -> tuple[Array, Array]: ...
