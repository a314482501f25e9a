//! Screens of equality. Rows that occur in many comparisons are precomputed once.

use ndarray::ArrayView2;

use super::columns::{DenseColumns, PooledRows, select_screen_rows};
use super::parallel::run_in_parallel;
use super::row::Row;
use super::settings::{Settings, Test, TestDefinition};
use crate::equality::{
    FixedGroup, FixedGroupRole, GroupDesign, is_pairwise_metric, mmd, permanova,
};
use crate::error::{Result, reject_argument};
use crate::input::{Bandwidth, Block, BlockData, ClusterMembership, Labels};
use crate::options::Calibration;
use crate::pairwise::{DistanceSource, Matrix, MatrixKind};
use crate::runtime::ExecutionContext;

/// Compares each column between all groups, or between the test's group and the `control`.
pub(super) fn compare_by_column(
    ctx: &ExecutionContext,
    table: ArrayView2<f64>,
    groups: &Labels,
    control: Option<usize>,
    tests: &[(usize, usize)],
    settings: &Settings,
) -> Result<Vec<Row>> {
    let (columns, rows) = DenseColumns::new(ctx, table, None, Some(groups), settings)?;
    if control.is_some() {
        require_constant_groups(groups, &rows, settings)?;
    }
    let options = &settings.model.adapt_options(&settings.options);
    run_in_parallel(ctx, tests, |ctx, (column, group), n| {
        let complete_rows = columns.drop_missing_rows(&rows, [column]);
        let pair = control.map(|control| (group, control));
        let PooledRows { rows, labels, group_count } =
            PooledRows::new(groups, complete_rows.as_ref().unwrap_or(&rows), pair);
        let block = columns.get_block(column).with(settings.measures[0]);
        *n = rows.len();
        let design = GroupDesign::new(&block, labels, group_count, rows, options)?;
        run_group_test(ctx, &design, settings)
    })
}

/// Compares groups with all the other rows, on all columns.
pub(super) fn compare_against_rest(
    ctx: &ExecutionContext,
    data: &Block,
    groups: &Labels,
    tests: &[(usize, usize)],
    settings: &Settings,
) -> Result<Vec<Row>> {
    let (mut block, usable) = validate_data(ctx, data, groups, settings)?;
    if tests.is_empty() {
        return Ok(Vec::new());
    }
    let fixed = precompute_all_rows(ctx, &mut block, &usable, groups.class_count, settings)?;
    let mut index_of_row = vec![0; block.rows()];
    usable.iter().zip(0..).for_each(|(&row, index)| index_of_row[row as usize] = index);
    let options = &settings.model.adapt_options(&settings.options);
    run_in_parallel(ctx, tests, |ctx, test, n| {
        let PooledRows { rows, labels, group_count } = PooledRows::new(groups, &usable, Some(test));
        let indices: Vec<u32> = rows.iter().map(|&row| index_of_row[row as usize]).collect();
        *n = rows.len();
        let mut design = GroupDesign::new(&block, labels, group_count, rows, options)?;
        design.fixed = fixed.as_ref().zip(Some(FixedGroupRole::Both(&indices)));
        run_group_test(ctx, &design, settings)
    })
}

/// Compares pairs of groups on all columns.
pub(super) fn compare_group_pairs(
    ctx: &ExecutionContext,
    data: &Block,
    groups: &Labels,
    tests: &[(usize, usize)],
    settings: &Settings,
) -> Result<Vec<Row>> {
    let options = &settings.model.adapt_options(&settings.options);
    let (block, rows) = validate_data(ctx, data, groups, settings)?;
    let mut members = vec![Vec::new(); groups.class_count];
    for (&row, group) in rows.iter().zip(groups.select_codes(&rows)) {
        members[group as usize].push(row);
    }
    let controls = precompute_controls(ctx, &block, &members, tests, settings)?;
    run_in_parallel(ctx, tests, |ctx, (first, second), n| {
        let labels = [vec![0; members[first].len()], vec![1; members[second].len()]].concat();
        *n = labels.len();
        let rows = [&members[first][..], &members[second]].concat();
        let mut design = GroupDesign::new(&block, labels, 2, rows, options)?;
        design.fixed = controls[second].as_ref().zip(Some(FixedGroupRole::Group(1)));
        run_group_test(ctx, &design, settings)
    })
}

/// Returns `data` under the screen's measure, and its usable rows.
fn validate_data<'a>(
    ctx: &ExecutionContext,
    data: &Block<'a>,
    groups: &Labels,
    settings: &Settings,
) -> Result<(Block<'a>, Vec<u32>)> {
    let block = data.clone().with_name("data").with(settings.measures[0]);
    let rows = select_screen_rows(ctx, &[&block], Some(groups), settings)?;
    require_constant_groups(groups, &rows, settings)?;
    Ok((block, rows))
}

fn require_constant_groups(groups: &Labels, rows: &[u32], settings: &Settings) -> Result<()> {
    let Some(clusters) = &settings.options.clusters else { return Ok(()) };
    let labels = groups.select_codes(rows);
    ClusterMembership::new(clusters, rows).collapse_by_cluster("groups", &labels).map(drop)
}

fn run_group_test(
    ctx: &ExecutionContext,
    design: &GroupDesign,
    settings: &Settings,
) -> Result<Row> {
    let (effect, outcome) = match settings.test.get_definition() {
        TestDefinition::Equality(compare_groups) => compare_groups(ctx, design)?,
        TestDefinition::Permanova => {
            let result = permanova::run_test(ctx, design, &settings.model, &settings.options)?;
            (result.r_squared, result.outcome)
        }
        _ => return reject_argument("test", "must be a test of equality for this screen"),
    };
    Ok(Row::new(&outcome, effect))
}

/// Below this row count, within-group pairs cost no more than the rest of a test.
const MIN_PRECOMPUTED_ROWS: usize = 64;
/// If the control is this many times larger than a group, resamples read only that group's pairs.
const TINY_GROUP_RATIO: usize = 32;
/// Against the rest, precomputation costs three passes over all pairs instead of one per group.
const MIN_PRECOMPUTED_GROUPS: usize = 4;

/// Precomputes each group of `members` that is the second group of some test, where that saves
/// time.
///
/// Sums are precomputed even for a single test, so that results are bitwise independent of how
/// tests are batched. Cached distances do not affect results.
fn precompute_controls(
    ctx: &ExecutionContext,
    block: &Block,
    members: &[Vec<u32>],
    tests: &[(usize, usize)],
    settings: &Settings,
) -> Result<Vec<Option<FixedGroup>>> {
    // Per group: the number of tests in which it is second, and the maximum size of their first.
    let mut uses = vec![(0, 0); members.len()];
    for &(first, second) in tests {
        uses[second] = (uses[second].0 + 1, uses[second].1.max(members[first].len()));
    }
    // A median bandwidth depends on both groups, so the control's kernel differs between tests.
    let has_median = matches!(block.measure.bandwidth, Bandwidth::Median | Bandwidth::Adaptive);
    let family = get_matrix_kind(block, settings)
        .filter(|&kind| !(kind == MatrixKind::Kernel && has_median));
    let has_resamples = settings.options.calibration != Calibration::None;
    let prepare = |(rows, (use_count, max_size)): (&Vec<u32>, (usize, usize))| {
        let n = rows.len();
        let reuses_distances = use_count > 1
            && (family.is_none() || (has_resamples && TINY_GROUP_RATIO * max_size >= n));
        let saves_time =
            n >= MIN_PRECOMPUTED_ROWS && use_count > 0 && (family.is_some() || reuses_distances);
        if !(saves_time && has_fixed_distances(block, settings)) {
            return Ok(None);
        }
        let Some(points) = DistanceSource::new(ctx, block, rows)?.points().cloned() else {
            return Ok(None);
        };
        let source = DistanceSource::from_points(ctx, points, n, n)?;
        let caches_distances = reuses_distances || block.measure.bandwidth.is_grid();
        let raw = Matrix::from_source(ctx, source, caches_distances)?;
        let distances = (reuses_distances && raw.source.count_computed_columns() == 0)
            .then(|| raw.source.clone());
        let fixed = match family {
            Some(family) => FixedGroup::new(ctx, block, &raw, family)?,
            None if distances.is_some() => Some(FixedGroup::from_sums(ctx, &raw, Vec::new())?),
            None => None,
        };
        Ok(fixed.map(|fixed| FixedGroup { distances, ..fixed }))
    };
    members.iter().zip(uses).map(prepare).collect()
}

/// Precomputes all `rows` for testing each group against the rest, where that saves time. Every
/// test then has the same median, so the bandwidth of `block` is resolved in place.
fn precompute_all_rows(
    ctx: &ExecutionContext,
    block: &mut Block,
    rows: &[u32],
    group_count: usize,
    settings: &Settings,
) -> Result<Option<FixedGroup>> {
    let saves_time = rows.len() >= MIN_PRECOMPUTED_ROWS
        && group_count >= MIN_PRECOMPUTED_GROUPS
        && has_fixed_distances(block, settings);
    let Some(family) = get_matrix_kind(block, settings).filter(|_| saves_time) else {
        return Ok(None);
    };
    let is_one_pass =
        family == MatrixKind::Distance || matches!(block.measure.bandwidth, Bandwidth::Fixed(_));
    let raw = Matrix::from_source(ctx, DistanceSource::new(ctx, block, rows)?, !is_one_pass)?;
    if family == MatrixKind::Kernel {
        let Some(bandwidth) = mmd::resolve_bandwidth(ctx, &raw, &block.measure)? else {
            return Ok(None);
        };
        block.measure.bandwidth = bandwidth;
    }
    FixedGroup::new(ctx, block, &raw, family)
}

/// The kind of matrix that the test uses, if it requires only group sums.
fn get_matrix_kind(block: &Block, settings: &Settings) -> Option<MatrixKind> {
    match settings.test {
        Test::EnergyDistance if !block.is_sortable() => Some(MatrixKind::Distance),
        Test::Mmd => Some(MatrixKind::Kernel),
        _ => None,
    }
}

/// Whether distances are computed from coordinates and are the same in every test. Cluster
/// subsampling makes them differ.
fn has_fixed_distances(block: &Block, settings: &Settings) -> bool {
    let is_rows = matches!(block.data, BlockData::Coordinates(_));
    is_rows && is_pairwise_metric(block.measure.metric) && settings.options.clusters.is_none()
}
