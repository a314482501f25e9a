//! A fixed reference sample against which batches are tested, for drift monitoring.

use std::fmt;

use ndarray::{Array1, Array2, ArrayView2};

use super::design::GroupDesign;
use super::energy::{self, EnergyDistance};
use super::fixed_group::{FixedGroup, FixedGroupRole, is_pairwise_metric};
use super::mmd::{self, Mmd};
use crate::backend::WithinGroupSums;
use crate::capabilities::{self, Capabilities, Feature};
use crate::error::{Error, Result, reject_argument, require_rows};
use crate::input::{
    Bandwidth, Block, BlockData, Labels, Measure, select_complete_rows, select_usable_rows,
};
use crate::options::Options;
use crate::pairwise::{DistanceSource, Matrix, MatrixKind};
use crate::runtime::ExecutionContext;

/// A sample whose within-sample sums are precomputed, so that a test costs only the distances to
/// the batch and the resamples. `T` is the test's result type. It owns a copy of the rows, and can
/// be shared between threads.
///
/// ```
/// use distkern::equality::{Reference, Samples, energy_distance};
/// use distkern::{Options, Rng, ndarray::Array2};
///
/// let wave = |n, shift| Array2::from_shape_fn((n, 3), |(i, k)| ((i * (k + 1)) as f64).sin() + shift);
/// let (rows, batch) = (wave(300, 0.0), wave(20, 1.0));
/// let options = Options { rng: Rng::Seed(7), n_resamples: 999, ..Options::default() };
/// let reference = Reference::energy_distance(&rows, &options)?;
/// let single = energy_distance(&Samples::separate([rows.view(), batch.view()]), &options)?;
/// assert_eq!(reference.test(&batch, &options)?.outcome.pvalue, single.outcome.pvalue);
/// # Ok::<(), distkern::Error>(())
/// ```
pub struct Reference<T> {
    rows: Array2<f64>,
    /// Indices of the rows without missing values.
    complete_indices: Vec<u32>,
    measure: Measure,
    fixed: Option<FixedGroup>,
    test: ReferenceTest<T>,
}

struct ReferenceTest<T> {
    run: fn(&ExecutionContext, &GroupDesign) -> Result<T>,
    capabilities: &'static Capabilities,
    family: MatrixKind,
    min_rows: usize,
}

const ENERGY: ReferenceTest<EnergyDistance> = ReferenceTest {
    run: energy::run_test,
    capabilities: &capabilities::ENERGY_REFERENCE,
    family: MatrixKind::Distance,
    min_rows: 1,
};
const MMD: ReferenceTest<Mmd> = ReferenceTest {
    run: mmd::run_test,
    capabilities: &capabilities::MMD_REFERENCE,
    family: MatrixKind::Kernel,
    min_rows: 2,
};

impl Reference<EnergyDistance> {
    /// Prepares `rows` for the energy test. Of the options, those on threads, memory, missing
    /// values and monitoring apply.
    pub fn energy_distance<'a>(rows: impl Into<Block<'a>>, options: &Options) -> Result<Self> {
        Self::new(ENERGY, rows.into(), None, options)
    }

    /// Like the public constructor, but reuses the output of [`Self::serialize_sums`] if given.
    #[doc(hidden)]
    pub fn from_serialized(rows: Block, saved: Option<&[f64]>, options: &Options) -> Result<Self> {
        Self::new(ENERGY, rows, saved, options)
    }
}

impl Reference<Mmd> {
    /// Prepares `rows` for MMD. A median or adaptive bandwidth is computed from these rows alone,
    /// and [`Self::measure`] returns its value. Options apply as for
    /// [`Reference::energy_distance`].
    pub fn mmd<'a>(rows: impl Into<Block<'a>>, options: &Options) -> Result<Self> {
        Self::new(MMD, rows.into(), None, options)
    }

    /// Like the public constructor, but reuses the output of [`Self::serialize_sums`] if given.
    #[doc(hidden)]
    pub fn from_serialized(rows: Block, saved: Option<&[f64]>, options: &Options) -> Result<Self> {
        Self::new(MMD, rows, saved, options)
    }
}

impl<T> Reference<T> {
    fn new(
        test: ReferenceTest<T>,
        block: Block,
        saved: Option<&[f64]>,
        options: &Options,
    ) -> Result<Self> {
        let mut block = block.with_name("rows");
        let values = get_coordinates(&block)?;
        if !is_pairwise_metric(block.measure.metric) {
            test.capabilities.require_feature(Feature::Standardized)?;
        }
        options.run_with_context(|ctx| {
            let complete_indices = select_usable_rows(ctx, &[&block], &[], options.nan_policy)?;
            require_rows("rows", complete_indices.len(), test.min_rows)?;
            let _copy = ctx.reserve_bytes(values.len() * size_of::<f64>())?;
            let is_one_pass = matches!(block.measure.bandwidth, Bandwidth::Fixed(_))
                || test.family == MatrixKind::Distance;
            let source = DistanceSource::new(ctx, &block, &complete_indices)?;
            let raw = Matrix::from_source(ctx, source, saved.is_none() && !is_one_pass)?;
            if test.family == MatrixKind::Kernel {
                let Some(bandwidth) = mmd::resolve_bandwidth(ctx, &raw, &block.measure)? else {
                    return reject_argument(
                        "bandwidth",
                        "must be a number: the reference's rows are all equal, or their median \
                         distance is outside the range of float64",
                    );
                };
                block.measure.bandwidth = bandwidth;
            }
            let fixed = match saved {
                None => FixedGroup::new(ctx, &block, &raw, test.family)?,
                Some([]) => None,
                Some(saved) => {
                    let sums = deserialize_sums(saved, complete_indices.len(), &block.measure)?;
                    Some(FixedGroup::from_sums(ctx, &raw, sums)?)
                }
            };
            let rows = values.as_standard_layout().into_owned();
            Ok(Self { rows, complete_indices, measure: block.measure, fixed, test })
        })
    }

    /// The rows passed to the constructor.
    pub fn rows(&self) -> ArrayView2<'_, f64> {
        self.rows.view()
    }

    /// How rows are compared. For MMD the bandwidth is a number or a grid of them.
    pub fn measure(&self) -> Measure {
        self.measure
    }

    /// The precomputed sums, in a format specific to this version of the crate.
    #[doc(hidden)]
    pub fn serialize_sums(&self) -> Vec<f64> {
        let sums = self.fixed.iter().flat_map(|fixed| &fixed.sums);
        sums.flat_map(WithinGroupSums::serialize_values).collect()
    }

    /// Returns the result of the two-sample test of the reference and `batch`, under
    /// [`Self::measure`]. `Calibration::Auto` never selects cycles. `strata` must list the
    /// reference's rows and then the batch's. Cycles, the approximation and clusters are rejected,
    /// since each reads all pairs of rows again.
    pub fn test<'a>(&self, batch: impl Into<Block<'a>>, options: &Options) -> Result<T> {
        let batch = batch.into().with_name("batch");
        let values = get_coordinates(&batch)?;
        self.test.capabilities.validate_options(options, false)?;
        if ![Measure::default(), self.measure].contains(&batch.measure) {
            let reason = "cannot set a measure: the reference's measure applies";
            return reject_argument("batch", reason);
        }
        let width = self.rows.ncols();
        if values.ncols() != width {
            let reason = format!("has {} columns but the reference has {width}", values.ncols());
            return reject_argument("batch", reason);
        }
        let n = self.rows.nrows();
        let block = Block::new(BlockData::Coordinates(vec![self.rows.view(), values.view()]))
            .with(self.measure);
        let groups = Labels::from_codes((0..block.rows()).map(|row| Some(usize::from(row >= n))));
        let result = options.run_with_context(|ctx| {
            let rows = self.select_rows(ctx, &batch, options)?;
            let reference_count = rows.partition_point(|&row| (row as usize) < n);
            require_rows("the reference", reference_count, self.test.min_rows)?;
            require_rows("batch", rows.len() - reference_count, self.test.min_rows)?;
            let mut design =
                GroupDesign::new(&block, groups.select_codes(&rows), 2, rows, options)?;
            design.plan.rule_out_cycles();
            design.input_labels = Some(&groups);
            // The cached sums are invalid if a missing stratum has dropped reference rows.
            if reference_count == self.complete_indices.len() {
                design.fixed = self.fixed.as_ref().zip(Some(FixedGroupRole::Group(0)));
            }
            (self.test.run)(ctx, &design)
        });
        result.map_err(|error| match error {
            Error::ZeroRow { place, .. } => Error::ZeroRow { argument: "batch".into(), place },
            other => other,
        })
    }

    /// The usable rows of the reference and then of `batch`. The reference is not scanned again.
    fn select_rows(
        &self,
        ctx: &ExecutionContext,
        batch: &Block,
        options: &Options,
    ) -> Result<Vec<u32>> {
        let n = self.rows.nrows();
        let policy = options.nan_policy;
        let batch_rows = select_usable_rows(ctx, &[batch], &[], policy)?;
        let placeholder = Array1::zeros(n + batch.rows());
        let pooled = Block::from(&placeholder).with_name("the reference with the batch");
        let labeled = select_complete_rows(ctx, &[&pooled], &options.collect_labels(None), policy)?;
        let mut rows = self.complete_indices.clone();
        rows.extend(batch_rows.iter().map(|row| row + n as u32));
        if labeled.len() < placeholder.len() {
            rows.retain(|row| labeled.binary_search(row).is_ok());
        }
        Ok(rows)
    }
}

impl<T> fmt::Debug for Reference<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        (formatter.debug_struct("Reference"))
            .field("shape", &self.rows.dim())
            .field("measure", &self.measure)
            .finish_non_exhaustive()
    }
}

fn get_coordinates<'a>(block: &Block<'a>) -> Result<ArrayView2<'a, f64>> {
    match &block.data {
        BlockData::Coordinates(parts) => Ok(parts[0]),
        BlockData::Precomputed(_) => reject_argument(
            &block.name,
            "cannot be precomputed: a reference computes the distances to each batch from the rows",
        ),
    }
}

fn deserialize_sums(saved: &[f64], rows: usize, measure: &Measure) -> Result<Vec<WithinGroupSums>> {
    let kernel_count =
        if let Bandwidth::Grid(grid) = &measure.bandwidth { grid.values().len() } else { 1 };
    let chunk_len = WithinGroupSums::count_serialized_values(rows);
    if saved.len() != kernel_count * chunk_len {
        let reason = "is damaged: its sums do not match its row count";
        return reject_argument("the saved reference", reason);
    }
    Ok(saved.chunks(chunk_len).filter_map(WithinGroupSums::from_serialized).collect())
}
