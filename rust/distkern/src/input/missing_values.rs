//! Detection of missing and infinite values, and selection of complete rows.

use ndarray::ArrayView2;

use super::precomputed::reject_distance_matrix;
use super::{Block, BlockData, Labels};
use crate::error::{Error, Place, Result, reject_argument};
use crate::runtime::ExecutionContext;

/// Row indices are stored in 31 bits.
const MAX_ROWS: usize = i32::MAX as usize;

/// What to do with a row that has a NaN or a missing label.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NanPolicy {
    /// Fail with an error that names the row.
    #[default]
    Raise,
    /// Drop the row, from every block.
    Omit,
}

/// Fails unless the block `reference` has `rows` rows, the row count of `argument`.
pub(super) fn require_equal_rows(argument: &str, rows: usize, reference: &Block) -> Result<()> {
    let expected = reference.rows();
    if rows != expected {
        let reference = reference.name.clone();
        return Err(Error::RowMismatch { argument: argument.into(), rows, reference, expected });
    }
    Ok(())
}

/// Like [`select_complete_rows`], but also rejects a distance matrix that is passed as coordinates.
pub(crate) fn select_usable_rows(
    ctx: &ExecutionContext,
    blocks: &[&Block],
    labels: &[(&str, Option<&Labels>)],
    policy: NanPolicy,
) -> Result<Vec<u32>> {
    for block in blocks {
        if let BlockData::Coordinates(samples) = &block.data {
            for (k, sample) in samples.iter().enumerate().filter(|(_, sample)| sample.is_square()) {
                reject_distance_matrix(ctx, &block.format_sample_name(k), sample.view())?;
            }
        }
    }
    select_complete_rows(ctx, blocks, labels, policy)
}

/// Checks row-paired inputs and returns the rows that are complete in all of them.
pub(crate) fn select_complete_rows(
    ctx: &ExecutionContext,
    blocks: &[&Block],
    labels: &[(&str, Option<&Labels>)],
    policy: NanPolicy,
) -> Result<Vec<u32>> {
    let n = blocks[0].rows();
    for block in blocks {
        block.validate_metadata()?;
        require_equal_rows(&block.name, block.rows(), blocks[0])?;
    }
    if n > MAX_ROWS {
        return reject_argument(&blocks[0].name, format!("has more than {MAX_ROWS} rows"));
    }
    // Fail early if the row list, and the five lists that a design derives from it, cannot fit.
    drop(ctx.reserve_bytes(n * 6 * size_of::<u32>())?);
    let mut missing = vec![false; n];
    for block in blocks {
        match &block.data {
            BlockData::Coordinates(samples) => {
                let mut remaining = &mut missing[..];
                for (k, sample) in samples.iter().enumerate() {
                    ctx.check_cancelled()?;
                    let flags = remaining.split_off_mut(..sample.nrows()).unwrap_or_default();
                    if !sample.fold(true, |is_finite, value| is_finite & value.is_finite()) {
                        let name = block.format_sample_name(k);
                        mark_missing_rows(ctx, sample, &name, policy, flags)?;
                    }
                }
            }
            BlockData::Precomputed(matrix) if policy == NanPolicy::Omit => {
                matrix.mark_missing_rows(&mut missing)
            }
            BlockData::Precomputed(_) => {}
        }
    }
    for (name, labels) in labels.iter().filter_map(|&(name, labels)| Some((name, labels?))) {
        require_equal_rows(name, labels.codes.len(), blocks[0])?;
        for row in (0..n).filter(|&row| labels.codes[row].is_none()) {
            if policy == NanPolicy::Raise {
                let position = Place { row, column: None };
                return Err(Error::Missing { argument: name.into(), place: position });
            }
            missing[row] = true;
        }
    }
    let mut rows: Vec<u32> = (0..n as u32).collect();
    if missing.contains(&true) {
        rows.retain(|&row| !missing[row as usize]);
    }
    Ok(rows)
}

fn mark_missing_rows(
    ctx: &ExecutionContext,
    sample: &ArrayView2<f64>,
    name: &str,
    policy: NanPolicy,
    missing: &mut [bool],
) -> Result<()> {
    for (row, values) in sample.rows().into_iter().enumerate() {
        ctx.check_cancelled_every(1024, row)?;
        for (column, value) in values.iter().enumerate().filter(|(_, value)| !value.is_finite()) {
            let position = Place { row, column: (sample.ncols() > 1).then_some(column) };
            if value.is_infinite() {
                return Err(Error::Infinite { argument: name.into(), place: position });
            }
            if policy == NanPolicy::Raise {
                return Err(Error::Missing { argument: name.into(), place: position });
            }
            missing[row] = true;
        }
    }
    Ok(())
}
