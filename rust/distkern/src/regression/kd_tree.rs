//! A k-d tree whose leaves are sites: sets of rows with equal coordinates. It never splits tied
//! rows, so it does not depend on their order.

use std::ops::Range;

use crate::error::Result;
use crate::linalg::vector::{find_maximum, gather_rows};
use crate::runtime::ExecutionContext;

/// Nearest neighbors are sought within a node of at most this many sites.
const NEIGHBOR_BLOCK_SITES: usize = 256;

pub(crate) struct KdTree {
    /// The rows in depth-first order.
    order: Vec<u32>,
    /// For each site, its range in `order` and the depth of the split that precedes it.
    sites: Vec<(Range<u32>, u32)>,
}

impl KdTree {
    pub fn new(ctx: &ExecutionContext, points: &[&[f64]], row_count: usize) -> Result<Self> {
        let mut keyed: Vec<(f64, u32)> = (0..row_count as u32).map(|row| (0.0, row)).collect();
        let mut sites = Vec::new();
        let mut stack = vec![(0..row_count, 0, 0)];
        while let Some((range, depth, preceding_depth)) = stack.pop() {
            if range.len() > NEIGHBOR_BLOCK_SITES {
                ctx.check_cancelled()?;
            }
            match split_node(points, &mut keyed[range.clone()]).map(|count| range.start + count) {
                Some(middle) => stack.extend([
                    (middle..range.end, depth + 1, depth),
                    (range.start..middle, depth + 1, preceding_depth),
                ]),
                None => sites.push((range.start as u32..range.end as u32, preceding_depth)),
            }
        }
        Ok(Self { order: keyed.into_iter().map(|(_, row)| row).collect(), sites })
    }

    pub fn row_count(&self) -> usize {
        self.order.len()
    }

    pub fn site_count(&self) -> usize {
        self.sites.len()
    }

    pub fn get_site_rows(&self, site: usize) -> &[u32] {
        let range = &self.sites[site].0;
        &self.order[range.start as usize..range.end as usize]
    }

    /// Up to `count` rows that are distributed like all of them. `tie_breaker` orders the rows of
    /// a site, and is needed if the caller reads more than their coordinates.
    pub fn sample_rows(&self, count: usize, tie_breaker: Option<&[f64]>) -> Vec<u32> {
        let mut order = std::borrow::Cow::from(&self.order);
        if let Some(values) = tie_breaker {
            for (range, _) in &self.sites {
                let rows = &mut order.to_mut()[range.start as usize..range.end as usize];
                rows.sort_by(|&a, &b| values[a as usize].total_cmp(&values[b as usize]));
            }
        }
        let count = count.min(order.len());
        (0..count).map(|k| order[(2 * k + 1) * order.len() / (2 * count)]).collect()
    }

    /// The largest nodes that have at most `max_sites` sites, as ranges of sites.
    pub fn split_blocks(&self, max_sites: usize) -> Vec<Range<usize>> {
        let mut blocks = Vec::new();
        let mut stack = vec![Range { start: 0, end: self.sites.len() }];
        while let Some(node) = stack.pop() {
            match (node.start + 1..node.end).min_by_key(|&site| self.sites[site].1) {
                Some(middle) if node.len() > max_sites => {
                    stack.extend([middle..node.end, node.start..middle]);
                }
                _ => blocks.push(node),
            }
        }
        blocks
    }

    /// One row of each site of `block`.
    pub fn get_representatives(&self, block: Range<usize>) -> Vec<u32> {
        block.map(|site| self.get_site_rows(site)[0]).collect()
    }

    /// The pairs of sites in which one is among the `count` nearest to the other in their block,
    /// by ascending distance.
    pub fn find_neighbors(
        &self,
        ctx: &ExecutionContext,
        points: &[&[f64]],
        count: usize,
    ) -> Result<Vec<[u32; 2]>> {
        let mut pairs = Vec::new();
        for block in self.split_blocks(NEIGHBOR_BLOCK_SITES) {
            ctx.check_cancelled()?;
            let columns = gather_rows(points, &self.get_representatives(block.clone()));
            for i in 0..block.len() {
                let mut distances = vec![0.0; block.len()];
                for column in &columns {
                    distances
                        .iter_mut()
                        .zip(column)
                        .for_each(|(d, v)| *d += (v - column[i]).powi(2));
                }
                // Single precision keeps the ties of a regular grid, which the index then breaks.
                let keys = distances.iter().map(|&distance| (distance as f32).to_bits());
                let mut others: Vec<(u32, usize)> =
                    keys.zip(0..).filter(|key| key.1 != i).collect();
                if others.len() > count {
                    others.select_nth_unstable(count);
                }
                let to_pair = |j: usize| [i.min(j), i.max(j)].map(|k| (block.start + k) as u32);
                pairs
                    .extend(others.iter().take(count).map(|&(distance, j)| (distance, to_pair(j))));
            }
        }
        pairs.sort_unstable();
        pairs.dedup();
        Ok(pairs.into_iter().map(|(_, pair)| pair).collect())
    }
}

/// Partitions `node` near the median of the column with the largest variance. Returns the size of
/// the lower part, or `None` if the rows are tied in every column.
fn split_node(points: &[&[f64]], node: &mut [(f64, u32)]) -> Option<usize> {
    let size = node.len();
    if size == 1 {
        return None;
    }
    let (widest, variance) = find_maximum(points.iter().map(|column| {
        // With a member as the origin, tied rows give exactly 0.
        let offsets =
            node.iter().map(|&(_, row)| column[row as usize] - column[node[0].1 as usize]);
        let (sum, squares) =
            offsets.fold((0.0, 0.0), |(sum, squares), v| (sum + v, squares + v * v));
        squares - sum * sum / size as f64
    }));
    if variance == 0.0 {
        return None;
    }
    node.iter_mut().for_each(|(key, row)| *key = points[widest][*row as usize]);
    let median = node.select_nth_unstable_by(size / 2, |a, b| a.0.total_cmp(&b.0)).1.0;
    let below = node.iter().filter(|(key, _)| *key < median).count();
    let above = node.iter().filter(|(key, _)| *key > median).count();
    let lower_size = if below >= above { below } else { size - above };
    if lower_size != size / 2 {
        node.select_nth_unstable_by(lower_size, |a, b| a.0.total_cmp(&b.0));
    }
    Some(lower_size)
}
