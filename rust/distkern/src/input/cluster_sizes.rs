//! Rules for subsampling clusters of unequal size.
//!
//! A small cluster estimates its distribution with more noise than a large one. A test that cannot
//! correct for that would detect the difference of sizes, whatever the distributions. Every rule here
//! reads sizes and labels alone, and none depends on the order of the clusters.

use super::labels::Partition;

/// From this many clusters in every group, the studentized ratio is valid for any sizes.
const MIN_CLUSTERS_FOR_ANY_SIZES: usize = 10;
/// A group's sizes differ from the others' if the scaled Kolmogorov-Smirnov distance exceeds this.
/// It is just below that of a single cluster that is smaller than nineteen others.
const MAX_SIZE_DISTANCE: f64 = 0.95;
/// The minimum number of clusters in a size class, except in the class of the smallest sizes.
const MIN_CLASS_COUNT: usize = 4;
/// A few small clusters form a separate class only if the others allow this many permutations.
const MIN_PERMUTATIONS: usize = 100;
/// A cluster that is this many times smaller than the lower quartile would add only noise.
const NEGLIGIBLE_SIZE_RATIO: usize = 10;

/// Returns the clusters of each label, in ascending order of size.
fn sort_by_size(sizes: &[usize], labels: Option<&[u32]>) -> Vec<Vec<usize>> {
    let sort_class = |clusters: &[u32]| {
        let mut clusters: Vec<_> = clusters.iter().map(|&cluster| cluster as usize).collect();
        clusters.sort_by_key(|&cluster| sizes[cluster]);
        clusters
    };
    let partition = Partition::from_codes(labels.unwrap_or(&vec![0; sizes.len()]));
    partition.iter_classes().filter(|clusters| !clusters.is_empty()).map(sort_class).collect()
}

/// Whether some group's sizes differ from the other groups' by more than random assignment explains.
pub(crate) fn sizes_differ_by_group(sizes: &[usize], groups: &[u32]) -> bool {
    let mut all_sizes = sizes.to_vec();
    all_sizes.sort_unstable();
    sort_by_size(sizes, Some(groups)).iter().any(|clusters| {
        let count = clusters.len() as f64;
        let other_count = sizes.len() as f64 - count;
        let get_cdf_difference = |bound: usize| {
            let below = clusters.partition_point(|&cluster| sizes[cluster] < bound) as f64;
            let others_below = all_sizes.partition_point(|&size| size < bound) as f64 - below;
            (below / count - others_below / other_count).abs()
        };
        let bounds = clusters.iter().flat_map(|&cluster| [sizes[cluster], sizes[cluster] + 1]);
        let distance = bounds.map(get_cdf_difference).fold(0.0, f64::max);
        distance * (count * other_count / sizes.len() as f64).sqrt() > MAX_SIZE_DISTANCE
    })
}

/// For the studentized ratio: the maximum number of rows per cluster, if some group has too few
/// clusters to estimate its variance. With m in that group, it is (m - 1) / 2 times the smallest median size.
pub(crate) fn find_size_limit(sizes: &[usize], groups: &[u32]) -> Option<usize> {
    let by_group = sort_by_size(sizes, Some(groups));
    let min_count = by_group.iter().map(Vec::len).min()?;
    let min_median = by_group.iter().map(|clusters| sizes[clusters[clusters.len() / 2]]).min()?;
    (min_count < MIN_CLUSTERS_FOR_ANY_SIZES).then(|| min_median * (min_count.max(3) - 1) / 2)
}

/// For ball divergence: each cluster keeps the smallest size that any group of its stratum has at
/// the same quantile. `tie_breakers` order the clusters of one size.
pub(crate) fn match_size_quantiles(
    sizes: &[usize],
    groups: &[u32],
    strata: Option<&[u32]>,
    tie_breakers: &[u64],
) -> Vec<usize> {
    let mut kept_sizes = sizes.to_vec();
    for mut stratum in sort_by_size(sizes, strata) {
        stratum.sort_by_key(|&cluster| (groups[cluster], sizes[cluster], tie_breakers[cluster]));
        let by_group: Vec<_> = stratum.chunk_by(|&a, &b| groups[a] == groups[b]).collect();
        for group in &by_group {
            for (rank, &cluster) in group.iter().enumerate() {
                for other in &by_group {
                    let matched = other[(2 * rank + 1) * other.len() / (2 * group.len())];
                    kept_sizes[cluster] = kept_sizes[cluster].min(sizes[matched]);
                }
            }
        }
    }
    kept_sizes
}

/// For a test of independence: classes of clusters of similar size, each within one stratum.
pub(crate) struct SizeClasses {
    /// The smallest size in each cluster's class, or 0 for a cluster that is excluded.
    pub kept_sizes: Vec<usize>,
    /// The class of each cluster that is not excluded.
    pub classes: Vec<u32>,
}

impl SizeClasses {
    pub fn new(sizes: &[usize], strata: Option<&[u32]>) -> Self {
        let mut kept_sizes = vec![0; sizes.len()];
        let mut classes = vec![None; sizes.len()];
        let mut class_count = 0;
        for mut stratum in sort_by_size(sizes, strata) {
            let lower_quartile = sizes[stratum[(stratum.len() - 1) / 4]];
            stratum.retain(|&cluster| NEGLIGIBLE_SIZE_RATIO * sizes[cluster] >= lower_quartile);
            stratum.reverse();
            let descending: Vec<usize> = stratum.iter().map(|&cluster| sizes[cluster]).collect();
            let mut start = 0;
            for end in find_class_ends(&descending) {
                for &cluster in &stratum[start..end] {
                    kept_sizes[cluster] = descending[end - 1];
                    classes[cluster] = Some(class_count);
                }
                start = end;
                class_count += 1;
            }
        }
        Self { kept_sizes, classes: classes.into_iter().flatten().collect() }
    }
}

/// Splits descending `sizes` into classes. A class ends once it has four clusters and the next size is
/// under two thirds of its largest. The last three clusters instead start a class only where a size
/// is under half of the one before, so that they never force heavy subsampling of larger ones.
fn find_class_ends(sizes: &[usize]) -> Vec<usize> {
    let mut ends = Vec::new();
    let mut start = 0;
    let mut permutation_count = 1usize;
    for next in 1..sizes.len() {
        permutation_count = permutation_count.saturating_mul(next - start);
        let starts_class = if sizes.len() - next >= MIN_CLASS_COUNT {
            next - start >= MIN_CLASS_COUNT && 3 * sizes[next] < 2 * sizes[start]
        } else {
            permutation_count >= MIN_PERMUTATIONS && 2 * sizes[next] < sizes[next - 1]
        };
        if starts_class && sizes[next] < sizes[next - 1] {
            ends.push(next);
            start = next;
        }
    }
    ends.push(sizes.len());
    ends
}
