//! Multiple-testing adjustment of p-values.

/// The error rate that an adjustment controls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Adjust {
    /// The false discovery rate (Benjamini and Hochberg 1995).
    #[default]
    BenjaminiHochberg,
    /// The family-wise error rate (Holm 1979).
    Holm,
    /// No adjustment.
    None,
}

impl Adjust {
    /// Adjusts `pvalues`. NaN stays NaN, and does not count as a test.
    pub(super) fn adjust_pvalues(self, mut pvalues: Vec<f64>) -> Vec<f64> {
        let mut ranked: Vec<(f64, usize)> =
            pvalues.iter().copied().zip(0..).filter(|(p, _)| !p.is_nan()).collect();
        ranked.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let test_count = ranked.len() as f64;
        match self {
            Self::BenjaminiHochberg => {
                let mut running_min = 1f64;
                for (rank, &(p, index)) in ranked.iter().enumerate().rev() {
                    running_min = running_min.min(p * (test_count / (rank + 1) as f64));
                    pvalues[index] = running_min;
                }
            }
            Self::Holm => {
                let mut running_max = 0f64;
                for (rank, &(p, index)) in ranked.iter().enumerate() {
                    running_max = running_max.max(p * (test_count - rank as f64)).min(1.0);
                    pvalues[index] = running_max;
                }
            }
            Self::None => {}
        }
        pvalues
    }

    /// The p-value below which one more test is significant, given `discovery_count` discoveries.
    pub(super) fn compute_threshold(
        self,
        alpha: f64,
        test_count: usize,
        discovery_count: usize,
    ) -> f64 {
        match self {
            Self::BenjaminiHochberg => alpha * (discovery_count + 1) as f64 / test_count as f64,
            Self::Holm => alpha / (test_count - discovery_count) as f64,
            Self::None => alpha,
        }
    }
}
