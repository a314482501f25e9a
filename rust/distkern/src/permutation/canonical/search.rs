//! Individualization-refinement (McKay 1981): individualize each item of a tied cell in turn, and
//! keep the order with the minimum certificate. Twins and items in the orbit of a visited item
//! under the known automorphisms are pruned.

use std::cmp::Ordering;

use super::coloring::InitialColoring;
use super::partition::{OrderedPartition, differs_beyond_tolerance};
use crate::error::Result;
use crate::numeric::hash_u64;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::{LANES, LaneArray};
use crate::sort::argsort;

/// The number of edge visits that the whole search may make.
const MAX_EDGE_VISITS: usize = 1_000_000;

/// The remaining edge visits. A pass over the graph makes rows^2 x layers of them.
struct WorkBudget(usize);

impl WorkBudget {
    fn charge_pass(&mut self, graph: &LayeredGraph) -> Option<()> {
        self.0 = self.0.checked_sub(graph.ranks.len())?;
        Some(())
    }
}

/// The distinct rows as a complete graph, with one layer of edge colors for each block. Items are
/// the layers and then the rows, numbered in coordinate order, so that the search and its cost do
/// not depend on the input order.
pub(super) struct LayeredGraph {
    layer_count: usize,
    row_count: usize,
    /// Each entry's rank under approximate equality, among all layers' entries.
    ranks: Vec<u32>,
    initial_cells: OrderedPartition,
}

impl LayeredGraph {
    /// `None` if a single pass would exceed the work budget.
    pub fn new(
        ctx: &ExecutionContext,
        coloring: &InitialColoring,
        layers: &[u32],
        rows: &[u32],
    ) -> Result<Option<Self>> {
        let row_count = rows.len();
        let layer_count = layers.len();
        if (row_count * row_count).saturating_mul(layer_count) > MAX_EDGE_VISITS {
            return Ok(None);
        }
        let mut values = Vec::with_capacity(row_count * row_count * layer_count);
        let mut tile = AlignedBuffer::<LaneArray>::new_zeroed(row_count)?;
        for &layer in layers {
            let mut reader = coloring.sources[layer as usize].matrix.create_reader()?;
            let scale = coloring.scales[layer as usize];
            for panel_rows in rows.chunks(LANES) {
                ctx.check_cancelled()?;
                reader.set_rows(panel_rows);
                reader.fill_tile(rows, &mut tile);
                for lane in 0..panel_rows.len() {
                    values.extend(tile.iter().map(|column| column[lane] * scale));
                }
            }
        }
        let mut ranks = vec![0; values.len()];
        let sorted = argsort(ctx, &values)?;
        let is_tie =
            |&a: &u32, &b: &u32| !differs_beyond_tolerance(values[a as usize], values[b as usize]);
        for (rank, entries) in sorted.chunk_by(is_tie).enumerate() {
            entries.iter().for_each(|&entry| ranks[entry as usize] = rank as u32);
        }
        let mut initial_cells = OrderedPartition::new(layer_count + row_count, 0);
        let row_cells =
            coloring.rows.tied.iter().map(|cell| cell.start + layer_count..cell.end + layer_count);
        initial_cells.tied = coloring.layers.tied.iter().cloned().chain(row_cells).collect();
        Ok(Some(Self { layer_count, row_count, ranks, initial_cells }))
    }

    fn get_row(&self, layer: usize, row: usize) -> &[u32] {
        &self.ranks[(layer * self.row_count + row) * self.row_count..][..self.row_count]
    }

    /// Color refinement: splits cells by a hash of each item's edge and neighbor colors, until none
    /// splits. A hash collision only leaves more work for the search. `None` if `budget` runs out.
    fn refine_colors(&self, cells: &mut OrderedPartition, budget: &mut WorkBudget) -> Option<()> {
        while !cells.is_discrete() {
            budget.charge_pass(self)?;
            let colors = cells.compute_colors(self.layer_count + self.row_count);
            let colors: Vec<u64> = colors.into_iter().map(|color| hash_u64(color.into())).collect();
            let (layer_colors, row_colors) = colors.split_at(self.layer_count);
            let mut keys = vec![0u64; colors.len()];
            let mut edges = Vec::<u64>::new();
            for i in 0..self.row_count {
                edges.clear();
                edges.extend(row_colors);
                edges[i] = !edges[i];
                for (layer, color) in layer_colors.iter().enumerate() {
                    let mut layer_hash = 0u64;
                    let ranks = self.get_row(layer, i);
                    for ((edge, &rank), other) in edges.iter_mut().zip(ranks).zip(row_colors) {
                        let edge_hash = hash_u64(color ^ u64::from(rank));
                        *edge = edge_hash.wrapping_add(*edge);
                        layer_hash = layer_hash.wrapping_add(edge_hash.wrapping_mul(other | 1));
                    }
                    keys[layer] = keys[layer].wrapping_add(hash_u64(layer_hash ^ row_colors[i]));
                }
                keys[self.layer_count + i] =
                    edges.iter().fold(0, |key: u64, &edge| key.wrapping_add(hash_u64(edge)));
            }
            if !cells.split_by_key(|item| keys[item as usize]) {
                break;
            }
        }
        Some(())
    }

    /// Whether swapping `a` and `b`, two layers or two rows, is an automorphism.
    fn are_twins(&self, a: u32, b: u32) -> bool {
        let (a, b) = (a as usize, b as usize);
        if a < self.layer_count {
            return (0..self.row_count).all(|row| self.get_row(a, row) == self.get_row(b, row));
        }
        let (a, b) = (a - self.layer_count, b - self.layer_count);
        (0..self.layer_count).all(|layer| {
            let (first, second) = (self.get_row(layer, a), self.get_row(layer, b));
            first[a] == second[b]
                && (0..self.row_count)
                    .all(|other| other == a || other == b || first[other] == second[other])
        })
    }

    /// All edge colors, with the items in `order`.
    fn iter_certificate<'g>(&'g self, order: &'g [u32]) -> impl Iterator<Item = u32> + 'g {
        let (layers, rows) = order.split_at(self.layer_count);
        let rows = rows.iter().map(|&item| item as usize - self.layer_count);
        let matrix_rows = layers.iter().flat_map({
            let rows = rows.clone();
            move |&layer| rows.clone().map(move |i| self.get_row(layer as usize, i))
        });
        matrix_rows.flat_map(move |entries| rows.clone().map(move |j| entries[j]))
    }
}

struct SearchState<'g> {
    graph: &'g LayeredGraph,
    budget: WorkBudget,
    /// The items individualized between the root and the current node.
    path: Vec<u32>,
    /// The order with the minimum certificate so far, and its path.
    best: Option<(Vec<u32>, Vec<u32>)>,
    automorphisms: Vec<Vec<u32>>,
}

/// The order with the minimum certificate, or `None` if the work budget runs out.
pub(super) fn find_canonical_order(graph: &LayeredGraph) -> Option<Vec<u32>> {
    let budget = WorkBudget(MAX_EDGE_VISITS);
    let mut search =
        SearchState { graph, budget, path: Vec::new(), best: None, automorphisms: Vec::new() };
    search.search_subtree(graph.initial_cells.clone())?;
    search.best.map(|(order, _)| order)
}

impl SearchState<'_> {
    /// Returns the depth at which the search resumes.
    fn search_subtree(&mut self, mut cells: OrderedPartition) -> Option<usize> {
        let depth = self.path.len();
        self.graph.refine_colors(&mut cells, &mut self.budget)?;
        if !cells.is_discrete() {
            self.budget.charge_pass(self.graph)?;
            // All orders of a cell of twins are equivalent, and none refines another cell.
            let order = &cells.order;
            cells.tied.retain(|cell| {
                !order[cell.clone()].windows(2).all(|pair| self.graph.are_twins(pair[0], pair[1]))
            });
        }
        let Some(cell) = cells.tied.first() else { return Some(self.visit_leaf(cells.order)) };
        let mut candidates = cells.order[cell.clone()].to_vec();
        candidates.sort_unstable();
        let mut visited: Vec<u32> = Vec::new();
        for candidate in candidates {
            if self.compute_orbit(candidate).iter().any(|item| visited.contains(item))
                || visited.iter().any(|&item| self.graph.are_twins(item, candidate))
            {
                continue;
            }
            visited.push(candidate);
            let mut child = cells.clone();
            child.split_by_key(|item| u64::from(item != candidate));
            self.path.push(candidate);
            let resume_depth = self.search_subtree(child)?;
            self.path.pop();
            if resume_depth < depth {
                return Some(resume_depth);
            }
        }
        Some(depth)
    }

    fn visit_leaf(&mut self, order: Vec<u32>) -> usize {
        let compare_with = |(best, _): &(Vec<u32>, _)| {
            self.graph.iter_certificate(&order).cmp(self.graph.iter_certificate(best))
        };
        match (self.best.as_ref().map_or(Ordering::Less, compare_with), &self.best) {
            (Ordering::Equal, Some((best, best_path))) => {
                let mut automorphism = vec![0; order.len()];
                best.iter().zip(&order).for_each(|(&from, &to)| automorphism[from as usize] = to);
                self.automorphisms.push(automorphism);
                // The rest of this subtree is isomorphic to the one with the best order.
                return self.path.iter().zip(best_path).take_while(|(a, b)| a == b).count();
            }
            (Ordering::Less, _) => self.best = Some((order, self.path.clone())),
            _ => {}
        }
        self.path.len()
    }

    /// The orbit of `item` under the known automorphisms that fix the path.
    fn compute_orbit(&self, item: u32) -> Vec<u32> {
        let fixes_path = |map: &&Vec<u32>| self.path.iter().all(|&item| map[item as usize] == item);
        let stabilizer: Vec<_> = self.automorphisms.iter().filter(fixes_path).collect();
        let mut orbit = vec![item];
        let mut next = 0;
        while let Some(&from) = orbit.get(next) {
            for automorphism in &stabilizer {
                if !orbit.contains(&automorphism[from as usize]) {
                    orbit.push(automorphism[from as usize]);
                }
            }
            next += 1;
        }
        orbit
    }
}
