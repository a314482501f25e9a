//! A sparse set of rules from regression trees, as in RuleFit (Friedman and Popescu 2008).
//!
//! Trees supply candidates, forward selection chooses among them, and their thresholds are then
//! refitted. This runs twice: beside linear terms only, for a target that is mostly steps, and
//! beside the current model, for jumps in a smooth one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::regression_tree::{Condition, Rule, Tree};
use super::{BasisProposer, Context, Proposal};
use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::vector::{
    TIE_TOLERANCE, add_scaled, as_slices, compute_mean_square, find_maximum, multiply_into,
    multiply_vectors, sort_descending,
};
use crate::numeric::dot;
use crate::regression::axis::{Axis, AxisKind};
use crate::regression::forward_selection::{Selection, select_forward};
use crate::regression::ridge::Ridge;
use crate::runtime::ExecutionContext;

const MAX_CANDIDATES: usize = 192;
/// The most rules of one proposal. Jumps enter a few at a time, so that products can then fit a
/// change of slope.
const MAX_STEP_RULES: usize = 64;
const MAX_JUMP_RULES: usize = 3;
/// With up to this many coordinates, a jump comes with a change in each slope.
const MAX_SLOPES: usize = 8;
/// The forest has one tree for each of this many best root splits.
const TREE_COUNT: usize = 6;
/// The nodes of the first two levels are candidates beside any model.
const TOP_NODE_COUNT: usize = 6;
const MAX_LEAVES: usize = 40;
/// A tree whose penalized mean squared error exceeds the model's is discarded. In that comparison
/// a leaf pays this fraction of a rule's search cost.
const LEAF_PENALTY: f64 = 0.45;
/// The most cycles of selection and refitting.
const MAX_ITERATIONS: usize = 4;
/// The most jumps in the residuals that become candidates in one cycle.
const MAX_JUMPS: usize = 24;
/// A rule of several conditions must differ from the model in more rows, so it isolates no outlier.
const MIN_NOVEL_ROWS: f64 = 1.5;
/// A rule's noise variance is at least this fraction of the mean squared residual in its rows.
const LOCAL_NOISE_FRACTION: f64 = 0.25;
/// The chi-square that a rule needs beyond ln(n): beside linear terms, and beside the model.
const STEP_THRESHOLD: f64 = 3.0;
const JUMP_THRESHOLD: f64 = 6.0;
/// This many rows on each side of a threshold are ambiguous. A projection's error falls as
/// 1 / sqrt(n), so there it is this multiple of sqrt(n).
const AMBIGUOUS_ROWS: usize = 1;
const AMBIGUOUS_PROJECTION_ROWS: f64 = 0.3;
/// Beyond those, bands of rows end at these distances.
const BAND_ENDS: [usize; 2] = [3, 13];
/// This many of the first rules, and their conditions, become factors of products.
const MAX_FACTOR_RULES: usize = 4;

#[derive(Default)]
pub(super) struct TreeProposer {
    /// The number of axes on which trees were last grown from the target.
    forest_axis_count: usize,
    /// The rules of earlier proposals, within which there may be further jumps.
    regions: Vec<Rule>,
}

struct RuleSearch<'s> {
    ctx: &'s ExecutionContext<'s>,
    context: &'s Context<'s>,
    axes: &'s [&'s Axis],
}

impl BasisProposer for TreeProposer {
    fn propose(&mut self, ctx: &ExecutionContext, context: &Context) -> Result<Vec<Proposal>> {
        let subset = context.find_significant_subsets(1).pop();
        if !context.has_signal && subset.is_none() {
            return Ok(Vec::new());
        }
        let covariates = context.basis.covariates;
        let columns = covariates.columns.iter().map(|column| &column.axis);
        let axes: Vec<&Axis> =
            columns.chain(context.basis.axes.iter().map(|axis| &**axis)).collect();
        let search = RuleSearch { ctx, context, axes: &axes };
        let log_row_count = (context.target.len() as f64).ln();
        let mut selections = Vec::new();

        let mut nodes = Vec::new();
        let mut forest = Vec::new();
        if context.has_signal
            && std::mem::replace(&mut self.forest_axis_count, axes.len()) < axes.len()
        {
            (nodes, forest) = search.grow_forest()?;
        }
        if let Some(columns) = subset.filter(|columns| columns.len() > 1) {
            let mut tree = Tree::new(&axes, context.target);
            tree.grow_oblivious(ctx, context.model.noise_variance, columns)?;
            if search.is_competitive(&tree) {
                forest.splice(0..0, tree.leaves);
            }
        }
        if !forest.is_empty() {
            let linear = Ridge::new(&covariates.basis, &covariates.initial_variances, 1.0)?;
            selections.push(search.select_rules(
                &linear,
                forest,
                STEP_THRESHOLD + log_row_count,
                MAX_STEP_RULES,
            )?);
        }
        nodes.extend(search.find_jumps(context.residuals, &self.regions)?);
        selections.push(search.select_rules(
            context.ridge,
            nodes,
            JUMP_THRESHOLD + log_row_count,
            MAX_JUMP_RULES,
        )?);

        selections.retain(|rules| !rules.is_empty());
        self.regions.extend(
            selections.iter().flat_map(|rules| rules.iter().take(MAX_FACTOR_RULES).cloned()),
        );
        selections.iter().map(|rules| search.create_proposal(rules)).collect()
    }
}

impl RuleSearch<'_> {
    fn is_competitive(&self, tree: &Tree) -> bool {
        let n = self.context.target.len() as f64;
        let penalty =
            2.0 * LEAF_PENALTY * (n * self.axes.len() as f64).ln() * tree.leaves.len() as f64 / n;
        compute_mean_square(&tree.compute_residuals()) * (1.0 + penalty)
            < self.context.model.noise_variance
    }

    /// The top nodes of a tree on the target and, if that tree is competitive, all nodes of a forest.
    fn grow_forest(&self) -> Result<(Vec<Rule>, Vec<Rule>)> {
        let root = Tree::new(self.axes, self.context.target);
        let find_root_split = |axis| Ok(root.find_splits(self.ctx, axis..axis + 1)?.1);
        let mut splits = (0..self.axes.len()).map(find_root_split).collect::<Result<Vec<_>>>()?;
        sort_descending(&mut splits, |split| split.gain);
        let mut trees: Vec<Vec<Rule>> = Vec::new();
        let mut top_nodes = Vec::new();
        for split in splits.iter().take(TREE_COUNT) {
            let mut tree = Tree::new(self.axes, self.context.target);
            tree.split_leaves(&[split.condition]);
            tree.grow(self.ctx, self.context.model.noise_variance, MAX_LEAVES)?;
            if trees.is_empty() {
                top_nodes.extend(tree.nodes.iter().take(TOP_NODE_COUNT).cloned());
                if !self.is_competitive(&tree) {
                    break;
                }
            }
            trees.push(tree.nodes);
        }
        // Interleaved, so that a limit on the candidates drops the deepest nodes.
        let max_length = trees.iter().map(Vec::len).max().unwrap_or(0);
        Ok((
            top_nodes,
            (0..max_length)
                .flat_map(|k| trees.iter().filter_map(move |nodes| nodes.get(k).cloned()))
                .collect(),
        ))
    }

    /// A fit that misses a jump leaves residuals whose cumulative sum peaks there. Returns both
    /// sides of the highest peaks, on any axis, in all rows or in or beside one of `regions`.
    fn find_jumps(&self, residuals: &[f64], regions: &[Rule]) -> Result<Vec<Rule>> {
        let mut parents = BTreeSet::from([Rule::default()]);
        for rule in regions {
            parents.insert(rule.clone());
            parents.extend(rule.0.iter().map(|&condition| {
                rule.without_condition(condition).with_condition(condition.negate())
            }));
        }
        let mut jumps = Vec::new();
        for parent in parents {
            let terms = multiply_vectors(residuals, &parent.compute_indicator(self.axes));
            let norm = dot(&terms, &terms).sqrt().max(1e-300);
            for axis in 0..self.axes.len() {
                self.ctx.check_cancelled()?;
                let (threshold, peak) = find_maximum(self.accumulate(axis, &terms).map(f64::abs));
                let condition = Condition { axis, is_above: true, threshold: threshold as u32 + 1 };
                jumps.push((peak / norm, parent.split(condition)));
            }
        }
        sort_descending(&mut jumps, |jump| jump.0);
        Ok(jumps
            .into_iter()
            .take(MAX_JUMPS)
            .flat_map(|jump| jump.1)
            .filter(|rule| !matches!(rule.0[..], [Condition { is_above: false, .. }]))
            .collect())
    }

    /// The sums of `terms` over the rows below each threshold of an axis, from threshold 1.
    fn accumulate(&self, axis: usize, terms: &[f64]) -> impl Iterator<Item = f64> + use<> {
        let mut sums = vec![0.0; self.axes[axis].distinct_count];
        self.axes[axis]
            .ranks
            .iter()
            .zip(terms)
            .for_each(|(&rank, term)| sums[rank as usize] += term);
        sums.pop();
        sums.into_iter().scan(0.0, |total, sum| {
            *total += sum;
            Some(*total)
        })
    }

    /// Chooses up to `max_count` rules that reduce the residuals of `ridge` by `threshold` noise variances each.
    fn select_rules(
        &self,
        ridge: &Ridge,
        mut candidates: Vec<Rule>,
        threshold: f64,
        max_count: usize,
    ) -> Result<Vec<Rule>> {
        let n = self.context.target.len();
        let mut noise_variance = self.context.model.noise_variance;
        let mut squares = multiply_vectors(self.context.residuals, self.context.residuals);
        let mut rules = Vec::new();
        for iteration in 1..=MAX_ITERATIONS {
            let mut seen = BTreeSet::new();
            candidates.retain(|rule| seen.len() < MAX_CANDIDATES && seen.insert(rule.clone()));
            let _memory = self.ctx.reserve_bytes(candidates.len() * n * size_of::<f64>())?;
            let indicators: Vec<Vec<f64>> =
                candidates.iter().map(|rule| rule.compute_indicator(self.axes)).collect();
            let local_noise = indicators
                .iter()
                .map(|rows| LOCAL_NOISE_FRACTION * dot(rows, &squares) / dot(rows, rows).max(1.0));
            let noise_variances: Vec<f64> =
                local_noise.map(|local| local.max(noise_variance)).collect();
            let score = |j: usize, selected: usize, reduction: f64, novelty: f64| {
                let is_allowed = selected < max_count.min(n / 8)
                    && (novelty > MIN_NOVEL_ROWS || candidates[j].0.len() == 1);
                if is_allowed { reduction / noise_variances[j] - threshold } else { 0.0 }
            };
            let selection = select_forward(
                self.ctx,
                ridge,
                self.context.target,
                &as_slices(&indicators),
                &score,
            )?;
            let selected: Vec<Rule> =
                selection.indices.iter().map(|&j| candidates[j].clone()).collect();
            let has_converged = selected == rules;
            rules = selected;
            if has_converged || iteration == MAX_ITERATIONS {
                break;
            }
            let mut refitted = rules.clone();
            let residuals = self.refit_thresholds(&mut refitted, selection)?;
            squares = multiply_vectors(&residuals, &residuals);
            let error = compute_mean_square(&residuals) * n as f64 / (n - 3 * rules.len()) as f64;
            noise_variance = noise_variance.min(error.max(1e-6 * noise_variance));
            let simpler = refitted
                .iter()
                .flat_map(|rule| rule.0.iter().map(|&condition| rule.without_condition(condition)));
            let simpler: Vec<Rule> = simpler.filter(|rule| !rule.0.is_empty()).collect();
            candidates =
                [&refitted[..], &self.find_jumps(&residuals, &refitted)?, &simpler].concat();
        }
        Ok(rules)
    }

    /// Moves each threshold, in all rules that have it, to where the squared error is smallest.
    fn refit_thresholds(&self, rules: &mut [Rule], selection: Selection) -> Result<Vec<f64>> {
        let Selection { coefficients, mut residuals, .. } = selection;
        let splits: BTreeSet<Condition> = rules
            .iter()
            .flat_map(|rule| &rule.0)
            .map(|&condition| Condition { is_above: true, ..condition })
            .collect();
        for split in splits {
            self.ctx.check_cancelled()?;
            let find_side = |rule: &Rule| {
                [split, split.negate()].into_iter().find(|side| rule.0.contains(side))
            };
            // How much higher each row's fit is above the threshold than below it.
            let mut jumps = vec![0.0; residuals.len()];
            for (rule, &coefficient) in rules.iter().zip(&coefficients) {
                if let Some(side) = find_side(rule) {
                    let sign = if side.is_above { 1.0 } else { -1.0 };
                    add_scaled(
                        &mut jumps,
                        sign * coefficient,
                        &rule.without_condition(side).compute_indicator(self.axes),
                    );
                }
            }
            let compute_step = |split: Condition| {
                multiply_vectors(&jumps, &Rule(vec![split]).compute_indicator(self.axes))
            };
            add_scaled(&mut residuals, 1.0, &compute_step(split));
            let savings: Vec<f64> =
                residuals.iter().zip(&jumps).map(|(r, jump)| (r - jump).powi(2) - r * r).collect();
            let totals: Vec<f64> = self.accumulate(split.axis, &savings).collect();
            let current = totals[split.threshold as usize - 1];
            let (index, gain) = find_maximum(totals.iter().map(|total| total - current));
            let is_better = gain > TIE_TOLERANCE * self.context.model.noise_variance;
            let moved =
                if is_better { Condition { threshold: index as u32 + 1, ..split } } else { split };
            add_scaled(&mut residuals, -1.0, &compute_step(moved));
            for rule in rules.iter_mut() {
                if let Some(side) = find_side(rule) {
                    *rule = rule.with_condition(Condition { threshold: moved.threshold, ..side });
                }
            }
        }
        Ok(residuals)
    }

    fn create_proposal(&self, rules: &[Rule]) -> Result<Proposal> {
        let n = self.context.target.len();
        let group = FeatureMatrix::from_fn(self.ctx, n, rules.len(), |j, output| {
            output.copy_from_slice(&rules[j].compute_indicator(self.axes))
        })?;
        // On noise, a rule gains about the logarithm of the number of choices for it.
        let log_choice_count = |rule: &Rule| {
            (n as f64).ln() + rule.0.len().min(2) as f64 * (self.axes.len() as f64).ln()
        };
        let mut proposal =
            Proposal::new(vec![group], rules.iter().map(log_choice_count).sum::<f64>());
        let conditions =
            || rules.iter().flat_map(|rule| rule.0.iter().map(move |&condition| (rule, condition)));
        proposal.is_interaction = conditions().any(|(rule, condition)| {
            condition.axis != rule.0[0].axis
                || self.axes[condition.axis].kind == AxisKind::Projection
        });
        let leading = rules.iter().take(MAX_FACTOR_RULES);
        let factors = leading.flat_map(|rule| {
            rule.0.iter().map(|&condition| Rule(vec![condition])).chain([rule.clone()])
        });
        let coordinates = self.context.basis.covariates.coordinates();
        if rules.len() <= MAX_JUMP_RULES && coordinates.len() <= MAX_SLOPES {
            // The slopes may change at a jump too.
            let sides: Vec<Vec<f64>> = rules[0]
                .0
                .iter()
                .map(|&condition| Rule(vec![condition]).compute_indicator(self.axes))
                .collect();
            let fill = |j: usize, output: &mut [f64]| {
                multiply_into(
                    &sides[j / coordinates.len()],
                    coordinates[j % coordinates.len()],
                    output,
                )
            };
            proposal.groups.push(Arc::new(FeatureMatrix::from_fn(
                self.ctx,
                n,
                sides.len() * coordinates.len(),
                fill,
            )?));
        }
        for rule in factors.collect::<BTreeSet<_>>() {
            proposal.add_factor(&rule.compute_indicator(self.axes));
        }
        let splits = conditions().map(|(rule, condition)| {
            (rule.without_condition(condition), Condition { is_above: true, ..condition })
        });
        let mut bands = Vec::new();
        for (parent, split) in splits.collect::<BTreeSet<_>>() {
            for [ambiguous, others @ ..] in self.find_bands(&parent, split) {
                proposal.ambiguous_rows.extend(ambiguous);
                bands.extend(others.into_iter().filter(|band| !band.is_empty()));
            }
        }
        Ok(Proposal { threshold_bands: Some(bands), ..proposal })
    }

    /// For each side of `split`, the ambiguous rows of `parent`, and the bands beyond them.
    fn find_bands(&self, parent: &Rule, split: Condition) -> Vec<[Vec<u32>; 3]> {
        let axis = self.axes[split.axis];
        // With many ties, the rows of one value locate a jump well.
        if 2 * axis.distinct_count <= axis.order.len() {
            return Vec::new();
        }
        let indicator = parent.compute_indicator(self.axes);
        let members = axis.order.iter().filter(|&&row| indicator[row as usize] > 0.0);
        let (above, mut below): (Vec<u32>, Vec<u32>) =
            members.partition(|&&row| split.holds(self.axes, row as usize));
        below.reverse();
        let count = match axis.kind {
            AxisKind::Projection => {
                (AMBIGUOUS_PROJECTION_ROWS * ((above.len() + below.len()) as f64).sqrt()) as usize
                    + 1
            }
            _ => AMBIGUOUS_ROWS,
        };
        let ends = [0, count, count + BAND_ENDS[0], count + BAND_ENDS[1]];
        let cut_bands = |rows: Vec<u32>| {
            // Tied rows stay in one band.
            let is_new_value = |&end: &usize| {
                end == 0 || axis.ranks[rows[end] as usize] != axis.ranks[rows[end - 1] as usize]
            };
            let ends = ends.map(|end| (end..rows.len()).find(is_new_value).unwrap_or(rows.len()));
            [0, 1, 2].map(|k| rows[ends[k]..ends[k + 1]].to_vec())
        };
        vec![cut_bands(below), cut_bands(above)]
    }
}
