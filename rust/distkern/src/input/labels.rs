//! Group, stratum and cluster labels, and the partitions of rows that they define.

use std::collections::HashMap;
use std::hash::Hash;
use std::mem::replace;

use crate::error::{Error, Result};

/// One label per row, encoded in order of first appearance.
///
/// ```
/// let labels = distkern::Labels::new(["b", "a", "b"]);
/// assert_eq!(labels, distkern::Labels::new([7, 3, 7]));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Labels {
    pub(crate) codes: Vec<Option<u32>>,
    pub(crate) class_count: usize,
}

impl Labels {
    /// Encodes labels of any hashable type.
    pub fn new<L: Hash + Eq>(labels: impl IntoIterator<Item = L>) -> Self {
        Self::with_missing(labels.into_iter().map(Some))
    }

    /// Encodes `labels`, in which `None` is a missing value.
    pub fn with_missing<L: Hash + Eq>(labels: impl IntoIterator<Item = Option<L>>) -> Self {
        let mut code_of_label = HashMap::new();
        let mut encode_label = |label| {
            let next_code = code_of_label.len() as u32;
            *code_of_label.entry(label).or_insert(next_code)
        };
        let codes = labels.into_iter().map(|label| label.map(&mut encode_label)).collect();
        Self { codes, class_count: code_of_label.len() }
    }

    /// Equivalent to [`Self::with_missing`], but much faster if `codes` are below the row count.
    pub fn from_codes(codes: impl ExactSizeIterator<Item = Option<usize>> + Clone) -> Self {
        let max_code = codes.clone().flatten().max().unwrap_or(0);
        if max_code >= 4 * codes.len() {
            return Self::with_missing(codes);
        }
        let mut new_codes = vec![u32::MAX; max_code + 1];
        let mut class_count = 0;
        let mut encode_label = |code: usize| {
            if new_codes[code] == u32::MAX {
                new_codes[code] = class_count as u32;
                class_count += 1;
            }
            new_codes[code]
        };
        Self { codes: codes.map(|code| code.map(&mut encode_label)).collect(), class_count }
    }

    /// Returns the codes of `rows`, which must have no missing label.
    pub(crate) fn select_codes(&self, rows: &[u32]) -> Vec<u32> {
        rows.iter().filter_map(|&row| self.codes[row as usize]).collect()
    }
}

/// Renumbers `codes` from 0 in order of first appearance.
pub(crate) fn factorize_codes(codes: impl IntoIterator<Item: Hash + Eq>) -> Vec<u32> {
    Labels::new(codes).codes.into_iter().flatten().collect()
}

/// Indices grouped by class, ascending within each class.
pub(crate) struct Partition {
    pub members: Vec<u32>,
    pub sizes: Vec<usize>,
}

impl Partition {
    /// Groups the indices of `codes` by counting sort.
    pub fn from_codes(codes: &[u32]) -> Self {
        let mut sizes = vec![0; codes.iter().max().map_or(0, |&max_code| max_code as usize + 1)];
        codes.iter().for_each(|&code| sizes[code as usize] += 1);
        let advance_offset = |start: &mut usize, size: &usize| Some(replace(start, *start + size));
        let mut offsets: Vec<usize> = sizes.iter().scan(0, advance_offset).collect();
        let mut members = vec![0; codes.len()];
        for (index, &code) in codes.iter().enumerate() {
            members[offsets[code as usize]] = index as u32;
            offsets[code as usize] += 1;
        }
        Self { members, sizes }
    }

    pub fn iter_classes(&self) -> impl Iterator<Item = &[u32]> {
        let mut remaining = &self.members[..];
        self.sizes.iter().filter_map(move |&size| remaining.split_off(..size))
    }
}

/// The cluster sizes of a row list that is grouped by cluster, in order of first appearance.
#[derive(Clone)]
pub(crate) struct ClusterLayout {
    pub sizes: Vec<usize>,
}

impl ClusterLayout {
    pub fn cluster_count(&self) -> usize {
        self.sizes.len()
    }

    /// Whether every cluster has exactly one row.
    pub fn are_singletons(&self) -> bool {
        self.sizes.iter().all(|&size| size == 1)
    }

    /// Returns the cluster index of each row.
    pub fn expand_codes(&self) -> Vec<u32> {
        (0..).zip(&self.sizes).flat_map(|(code, &size)| std::iter::repeat_n(code, size)).collect()
    }

    /// Splits `items`, one per row, into one slice per cluster.
    pub fn split_by_cluster<'i, T>(&self, mut items: &'i [T]) -> impl Iterator<Item = &'i [T]> {
        self.sizes.iter().filter_map(move |&size| items.split_off(..size))
    }
}

/// The cluster of each usable row, before any subsampling.
pub(crate) struct ClusterMembership<'r> {
    rows: &'r [u32],
    /// The cluster index of each row, in order of first appearance.
    codes: Vec<u32>,
    /// For each cluster, the index in `rows` of its first row.
    first_indices: Vec<usize>,
    pub sizes: Vec<usize>,
}

impl<'r> ClusterMembership<'r> {
    pub fn new(labels: &Labels, rows: &'r [u32]) -> Self {
        let mut codes = labels.select_codes(rows);
        let mut new_codes = vec![None; labels.class_count];
        let mut first_indices = Vec::new();
        let mut sizes = Vec::new();
        for (index, code) in codes.iter_mut().enumerate() {
            *code = *new_codes[*code as usize].get_or_insert_with(|| {
                first_indices.push(index);
                sizes.push(0);
                sizes.len() as u32 - 1
            });
            sizes[*code as usize] += 1;
        }
        Self { rows, codes, first_indices, sizes }
    }

    /// Reduces per-row `values` to one per cluster. Fails, naming `argument`, if they vary within one.
    pub fn collapse_by_cluster<T: Copy + PartialEq>(
        &self,
        argument: &str,
        values: &[T],
    ) -> Result<Vec<T>> {
        for (index, &code) in self.codes.iter().enumerate() {
            let first = self.first_indices[code as usize];
            if values[index] != values[first] {
                let rows = [first, index].map(|index| self.rows[index] as usize);
                return Err(Error::VariesInCluster { argument: argument.into(), rows });
            }
        }
        Ok(self.first_indices.iter().map(|&first| values[first]).collect())
    }

    /// Returns the rows of the clusters that satisfy `include`, grouped by cluster.
    pub fn list_rows(&self, include: impl Fn(usize) -> bool) -> (Vec<u32>, ClusterLayout) {
        let mut rows = Partition::from_codes(&self.codes).members;
        rows.retain(|&index| include(self.codes[index as usize] as usize));
        rows.iter_mut().for_each(|index| *index = self.rows[*index as usize]);
        let sizes = (0..self.sizes.len()).filter(|&k| include(k)).map(|k| self.sizes[k]).collect();
        (rows, ClusterLayout { sizes })
    }
}
