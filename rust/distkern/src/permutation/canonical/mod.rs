//! A canonical order of rows and blocks, which depends only on their distances, so that one seed
//! gives one count for any order of the input. Rows and blocks form an ordered partition, which is
//! refined by cheap invariants and then by a search with a work budget.

mod coloring;
mod partition;
mod search;

use crate::error::Result;
use crate::pairwise::CenteredMatrix;
use crate::runtime::ExecutionContext;
use coloring::InitialColoring;
use search::{LayeredGraph, find_canonical_order};

/// What determined the canonical order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Canonical {
    /// Distances alone.
    Metric,
    /// The search ran out of budget, and coordinates broke the remaining ties.
    Coordinate,
}

/// The order of rows and blocks to which an independence test applied its random permutations.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Order {
    /// Indices into the rows used.
    pub rows: Vec<u32>,
    /// Indices into the blocks. The first of these blocks is not permuted.
    pub blocks: Vec<usize>,
    /// What determined `rows` and `blocks`.
    pub canonical: Canonical,
}

/// `strata` is one more layer of the graph, and always stays after `blocks`.
pub(crate) fn compute_canonical_order(
    ctx: &ExecutionContext,
    blocks: &[&CenteredMatrix],
    strata: Option<&CenteredMatrix>,
) -> Result<Order> {
    let sources: Vec<_> = blocks.iter().copied().chain(strata).collect();
    let mut coloring = InitialColoring::new(ctx, &sources, blocks.len())?;
    let mut canonical = Canonical::Metric;
    if !coloring.rows.is_discrete() {
        let (layers, rows) = coloring.sort_by_coordinates();
        let graph = LayeredGraph::new(ctx, &coloring, &layers, &rows)?;
        if let Some(order) = graph.as_ref().and_then(find_canonical_order) {
            let items = [&layers[..], &rows].concat();
            coloring.layers.order = order.iter().map(|&item| items[item as usize]).collect();
            coloring.rows.order = coloring.layers.order.split_off(layers.len());
        } else {
            canonical = Canonical::Coordinate;
            coloring.layers.order = layers;
            coloring.rows.order = rows;
        }
    }
    let blocks =
        coloring.layers.order[..blocks.len()].iter().map(|&layer| layer as usize).collect();
    Ok(Order { rows: coloring.expand_duplicates(), blocks, canonical })
}
