//! Two small networks, for surfaces in several covariates that kernels need too many rows for.
//!
//! Both consist of units, each a weighted sum of a prefix of: the constant, the coordinates, and
//! the hidden activations. So the derivative by a weight is its unit's derivative times its input.

use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::vector::{add_scaled, as_slices, multiply_into, scale_vector};
use crate::numeric::{dot, hash_index};
use crate::regression::kd_tree::KdTree;
use crate::runtime::ExecutionContext;

/// The prior standard deviations of weights. Gates may be steep, so that experts meet in a jump.
const EXPERT_DEVIATION: f64 = 1.0;
const GATE_DEVIATION: f64 = 40.0;
const LAYER_DEVIATION: f64 = 6.0;
const INITIAL_GATE_STEEPNESS: f64 = 2.0;
/// The initial size of output weights, and of hidden ones times the root of their unit's inputs.
const INITIAL_OUTPUT_WEIGHT: f64 = 0.05;
const INITIAL_HIDDEN_WEIGHT: f64 = 2.2;
/// A gate this far below the largest is exactly 0, because subnormal products are slow.
const MAX_LOGIT_GAP: f64 = 40.0;

#[derive(Clone, Copy)]
pub(super) enum Network {
    /// This many linear experts, blended by a softmax of linear gates. It suits kinks and jumps
    /// along planes, such as those of the maximum of several columns.
    MixtureOfExperts(usize),
    /// A layer of this many smooth hinges, then one of that many hinges and sigmoids. It suits
    /// smooth functions of other functions.
    Perceptron(usize, usize),
}

/// A network's values at each row.
pub(super) struct Evaluation {
    pub fitted: Vec<f64>,
    activations: Vec<Vec<f64>>,
    /// For each unit, the derivative of `fitted` by its weighted sum.
    derivatives: Vec<Vec<f64>>,
}

impl Network {
    /// The largest of each kind with at most `max_weights`, on `input_count` affine inputs.
    pub fn list_largest(input_count: usize, max_weights: usize) -> impl Iterator<Item = Self> {
        let fits =
            move |network: &Self| network.list_prior_deviations(input_count).len() <= max_weights;
        let mixture = (2..=16).rev().map(Self::MixtureOfExperts).find(fits);
        let perceptron =
            (2..=10).rev().map(|second| Self::Perceptron(second + 2, second)).find(fits);
        mixture.into_iter().chain(perceptron)
    }

    /// For each unit, its number of inputs and the prior standard deviation of their weights.
    fn list_units(self, input_count: usize) -> Vec<(usize, f64)> {
        match self {
            Self::MixtureOfExperts(count) => [
                vec![(input_count, EXPERT_DEVIATION); count],
                vec![(input_count, GATE_DEVIATION); count],
            ]
            .concat(),
            Self::Perceptron(first, second) => [
                vec![(input_count, LAYER_DEVIATION); first],
                vec![(input_count + first, LAYER_DEVIATION); second],
                vec![(input_count + first + second, LAYER_DEVIATION)],
            ]
            .concat(),
        }
    }

    pub fn list_prior_deviations(self, input_count: usize) -> Vec<f64> {
        self.list_units(input_count)
            .into_iter()
            .flat_map(|(count, deviation)| vec![deviation; count])
            .collect()
    }

    pub fn initialize_weights(self, ctx: &ExecutionContext, affine: &[&[f64]]) -> Result<Vec<f64>> {
        let mut weights = Vec::new();
        if let Self::MixtureOfExperts(count) = self {
            // Each expert is constant, and its gate is open for the rows nearest to one cell's center.
            weights.resize(count * affine.len(), 0.0);
            let order =
                KdTree::new(ctx, &affine[1..], affine[0].len())?.sample_rows(usize::MAX, None);
            for k in 0..count {
                let cell = &order[k * order.len() / count..(k + 1) * order.len() / count];
                let average = |column: &&[f64]| {
                    cell.iter().map(|&row| column[row as usize]).sum::<f64>() / cell.len() as f64
                };
                let center: Vec<f64> = affine[1..].iter().map(average).collect();
                weights.push(-INITIAL_GATE_STEEPNESS * dot(&center, &center) / 2.0);
                weights.extend(center.iter().map(|value| INITIAL_GATE_STEEPNESS * value));
            }
            return Ok(weights);
        }
        let units = self.list_units(affine.len());
        for (k, &(count, _)) in units.iter().enumerate() {
            let size = if k + 1 == units.len() {
                INITIAL_OUTPUT_WEIGHT
            } else {
                INITIAL_HIDDEN_WEIGHT / (count as f64).sqrt()
            };
            let indices = weights.len()..weights.len() + count;
            weights.extend(indices.map(|j| size * hash_index(j) as i64 as f64 / i64::MAX as f64));
        }
        Ok(weights)
    }

    pub fn evaluate(self, affine: &[&[f64]], weights: &[f64]) -> Evaluation {
        match self {
            Self::MixtureOfExperts(count) => evaluate_mixture(affine, weights, count),
            Self::Perceptron(first, second) => evaluate_perceptron(affine, weights, first, second),
        }
    }

    /// The derivative of the fit by each weight.
    pub fn compute_jacobian(
        self,
        ctx: &ExecutionContext,
        affine: &[&[f64]],
        evaluation: &Evaluation,
    ) -> Result<FeatureMatrix> {
        let inputs = [affine, &as_slices(&evaluation.activations)].concat();
        let units = self.list_units(affine.len()).into_iter().zip(&evaluation.derivatives);
        let pairs: Vec<_> = units
            .flat_map(|((count, _), derivative)| {
                inputs[..count].iter().map(move |input| (derivative, *input))
            })
            .collect();
        FeatureMatrix::from_fn(ctx, evaluation.fitted.len(), pairs.len(), |j, output| {
            multiply_into(pairs[j].0, pairs[j].1, output)
        })
    }
}

fn sum_weighted(inputs: &[&[f64]], weights: &[f64]) -> Vec<f64> {
    let mut sum = vec![0.0; inputs[0].len()];
    inputs.iter().zip(weights).for_each(|(input, &weight)| add_scaled(&mut sum, weight, input));
    sum
}

fn evaluate_mixture(affine: &[&[f64]], weights: &[f64], count: usize) -> Evaluation {
    let mut sums: Vec<_> =
        weights.chunks(affine.len()).map(|unit| sum_weighted(affine, unit)).collect();
    let (experts, gates) = sums.split_at_mut(count);
    let mut fitted = vec![0.0; affine[0].len()];
    for (i, fitted) in fitted.iter_mut().enumerate() {
        let largest = gates.iter().fold(f64::MIN, |largest, gate| largest.max(gate[i]));
        let mut total = 0.0;
        for (expert, gate) in experts.iter().zip(gates.iter_mut()) {
            gate[i] =
                if gate[i] > largest - MAX_LOGIT_GAP { (gate[i] - largest).exp() } else { 0.0 };
            total += gate[i];
            *fitted += gate[i] * expert[i];
        }
        *fitted /= total;
        // The sums are overwritten by the derivatives.
        for (expert, gate) in experts.iter_mut().zip(gates.iter_mut()) {
            let probability = gate[i] / total;
            gate[i] = probability * (expert[i] - *fitted);
            expert[i] = probability;
        }
    }
    Evaluation { fitted, activations: Vec::new(), derivatives: sums }
}

/// sqrt(1 + u^2) - 1 and its derivative. Beside linear terms it serves as a smooth hinge.
fn evaluate_hinge(sum: f64) -> (f64, f64) {
    let root = (1.0 + sum * sum).sqrt();
    (root - 1.0, sum / root)
}

/// u / sqrt(1 + u^2) and its derivative.
fn evaluate_sigmoid(sum: f64) -> (f64, f64) {
    let scale = 1.0 / (1.0 + sum * sum).sqrt();
    (sum * scale, scale * scale * scale)
}

fn evaluate_perceptron(
    affine: &[&[f64]],
    weights: &[f64],
    first: usize,
    second: usize,
) -> Evaluation {
    let first_inputs = affine.len();
    let second_inputs = first_inputs + first;
    let (first_weights, other_weights) = weights.split_at(first * first_inputs);
    let (second_weights, output_weights) = other_weights.split_at(second * second_inputs);
    let mut activations = Vec::new();
    let mut derivatives = Vec::<Vec<f64>>::new();
    for (k, unit) in
        first_weights.chunks(first_inputs).chain(second_weights.chunks(second_inputs)).enumerate()
    {
        let sums = sum_weighted(&[affine, &as_slices(&activations)].concat(), unit).into_iter();
        let (values, derivative) = if k < first + second / 2 {
            sums.map(evaluate_hinge).unzip()
        } else {
            sums.map(evaluate_sigmoid).unzip()
        };
        activations.push(values);
        derivatives.push(derivative);
    }
    let fitted = sum_weighted(&[affine, &as_slices(&activations)].concat(), output_weights);
    // Backpropagation.
    let (first_layer, second_layer) = derivatives.split_at_mut(first);
    for (derivative, &weight) in second_layer.iter_mut().zip(&output_weights[second_inputs..]) {
        scale_vector(derivative, weight);
    }
    for (k, derivative) in (first_inputs..).zip(first_layer) {
        let outgoing: Vec<f64> = second_weights.chunks(second_inputs).map(|unit| unit[k]).collect();
        let indirect = sum_weighted(&as_slices(second_layer), &outgoing);
        derivative
            .iter_mut()
            .zip(indirect)
            .for_each(|(value, sum)| *value *= output_weights[k] + sum);
    }
    derivatives.push(affine[0].to_vec());
    Evaluation { fitted, activations, derivatives }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn test_jacobian_matches_finite_differences() -> Result<()> {
        Options::default().run_with_context(|ctx| {
            let columns: Vec<Vec<f64>> =
                (0..4).map(|j| (0..40).map(|i| f64::from(i * i * j).cos()).collect()).collect();
            let affine = as_slices(&columns);
            for network in [Network::MixtureOfExperts(3), Network::Perceptron(4, 2)] {
                let count = network.list_prior_deviations(affine.len()).len();
                let weights: Vec<f64> = (0..count).map(|j| ((j * j) as f64).sin()).collect();
                let evaluation = network.evaluate(&affine, &weights);
                let jacobian = network.compute_jacobian(ctx, &affine, &evaluation)?;
                assert_eq!(jacobian.width(), count);
                for (j, column) in jacobian.columns().into_iter().enumerate() {
                    let mut moved = weights.clone();
                    moved[j] += 1e-7;
                    let fitted = network.evaluate(&affine, &moved).fitted;
                    assert!(
                        (0..40)
                            .all(|i| ((fitted[i] - evaluation.fitted[i]) / 1e-7 - column[i]).abs()
                                < 1e-4)
                    );
                }
            }
            Ok(())
        })
    }
}
