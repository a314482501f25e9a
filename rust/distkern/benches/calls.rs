//! Times every function with each of its options: `cargo bench -p distkern`.

use distkern::equality::{self, Model, Reference, Samples};
use distkern::independence as paired;
use distkern::ndarray::{Array2, s};
use distkern::screen::{self, Settings, Test};
use distkern::{
    Bandwidth, Block, Calibration, Kernel, Labels, Measure, Metric, Options, Rng, Variables,
};
use divan::{Bencher, Divan};

/// Each differs in one option from `Baseline`: 199 Monte Carlo resamples of five columns.
#[derive(Clone, Copy, Debug, PartialEq)]
enum BenchVariant {
    Baseline,
    OneColumn,
    Cosine,
    Discrete,
    Standardized,
    /// Standardized, with labels in the first column.
    MixedColumns,
    Precomputed,
    /// Exponent 0.5, or the Laplacian kernel.
    OtherTransform,
    Adaptive,
    Strata,
    /// Clusters of three rows.
    Clusters,
    Serial,
    MaxLag,
    Interval,
    NoResamples,
    Approximate,
    /// 9,999 resamples, by cycles or as `Auto` selects.
    Cycles,
    Defaults,
    PrecomputedDefaults,
}
use BenchVariant::*;

const METRICS: &[BenchVariant] = &[Baseline, Cosine, Discrete, Standardized];
const BLOCKS: &[BenchVariant] = &[OneColumn, MixedColumns, Precomputed];
const DESIGNS: &[BenchVariant] = &[NoResamples, Strata, Clusters];
const TRANSFORMS: &[BenchVariant] = &[OtherTransform, Approximate];
const CYCLIC: &[BenchVariant] = &[Cycles, Defaults, PrecomputedDefaults];
const SERIES: &[BenchVariant] = &[Serial, MaxLag];

/// No constant was tuned at these sizes. 761 is prime, and 2,310 is 2 x 3 x 5 x 7 x 11.
const ROW_COUNTS: [usize; 3] = [67, 761, 2310];

#[derive(Clone, Copy, Debug)]
struct BenchCase(usize, BenchVariant);

fn list_cases(variants: &[&[BenchVariant]]) -> Vec<BenchCase> {
    let cases_at = |n| variants.concat().into_iter().map(move |variant| BenchCase(n, variant));
    ROW_COUNTS.into_iter().flat_map(cases_at).collect()
}

impl BenchCase {
    /// Runs of three rows, so that each cluster lies in one group.
    fn create_groups(self, count: usize) -> Labels {
        Labels::new((0..self.0).map(|row| row / 3 % count))
    }

    fn create_options(self) -> Options {
        let (n_resamples, calibration) = match self.1 {
            NoResamples | Interval => (199, Calibration::None),
            Approximate => (199, Calibration::Approximate),
            Serial | MaxLag => (199, Calibration::Shifts),
            Cycles => (9999, Calibration::Cycles),
            Defaults | PrecomputedDefaults => (9999, Calibration::Auto),
            _ => (199, Calibration::MonteCarlo),
        };
        Options {
            n_resamples,
            calibration,
            rng: Rng::Seed(0),
            strata: (self.1 == Strata).then(|| Labels::new((0..self.0).map(|row| row % 4))),
            clusters: (self.1 == Clusters).then(|| self.create_groups(self.0)),
            serial: calibration == Calibration::Shifts,
            max_lag: usize::from(self.1 == MaxLag),
            confidence_level: (self.1 == Interval).then_some(0.95),
            ..Options::default()
        }
    }

    fn create_measure(self) -> Measure {
        let default = Measure::default();
        match self.1 {
            Cosine => Measure { metric: Metric::Cosine, ..default },
            Discrete => Measure { metric: Metric::Discrete, ..default },
            Standardized | MixedColumns => Measure { metric: Metric::Standardized, ..default },
            OtherTransform => Measure { exponent: 0.5, kernel: Kernel::Laplacian, ..default },
            Adaptive => Measure { bandwidth: Bandwidth::Adaptive, ..default },
            _ => default,
        }
    }

    fn is_precomputed(self) -> bool {
        matches!(self.1, Precomputed | PrecomputedDefaults)
    }

    fn label_column(self) -> Option<usize> {
        (self.1 == MixedColumns).then_some(0)
    }

    /// Pseudorandom values that differ between blocks.
    fn generate_rows(self, block: usize, columns: usize) -> Array2<f64> {
        Array2::from_shape_fn((self.0, columns), |(i, k)| {
            let value = (((5 * i + k + 1) as f64).powi(3) * ((block + 2) as f64).sqrt()).sin();
            if self.1 == Discrete || self.label_column() == Some(k) { value.round() } else { value }
        })
    }
}

struct BenchInputs {
    case: BenchCase,
    data: [Array2<f64>; 3],
    covariates: Array2<f64>,
    options: Options,
}

impl BenchInputs {
    fn new(case: BenchCase) -> Self {
        let data = [0, 1, 2].map(|block| {
            let rows = case.generate_rows(block, if case.1 == OneColumn { 1 } else { 5 });
            let compute_distances =
                || distkern::distance_matrix(&rows, &Options::default()).unwrap();
            if case.is_precomputed() { compute_distances() } else { rows }
        });
        Self { case, data, covariates: case.generate_rows(3, 2), options: case.create_options() }
    }

    fn get_block(&self, k: usize) -> Block<'_> {
        let data = &self.data[k];
        let block = if self.case.is_precomputed() { Block::distances(data) } else { data.into() };
        block.with(self.case.create_measure()).with_labels(self.case.label_column())
    }

    fn get_blocks(&self) -> [Block<'_>; 3] {
        [0, 1, 2].map(|k| self.get_block(k))
    }

    fn to_variables<'a>(&self, values: &'a Array2<f64>) -> Variables<'a> {
        Variables::from(values).with_labels(self.case.label_column())
    }

    fn get_samples(&self) -> Samples<'_> {
        Samples::pooled(self.get_block(0), self.case.create_groups(2))
    }

    fn create_settings(&self, test: Test) -> Settings {
        Settings {
            measures: [self.case.create_measure(); 2],
            options: self.options.clone(),
            rising: false,
            ..Settings::new(test)
        }
    }
}

macro_rules! benches {
    ($($name:ident: $variants:expr, |$inputs:ident| $call:expr;)+) => {$(
        #[divan::bench(args = list_cases(&$variants))]
        fn $name(bencher: Bencher, case: BenchCase) {
            let $inputs = BenchInputs::new(case);
            bencher.bench_local(|| $call.unwrap());
        }
    )+};
}

benches! {
    distance_covariance: [METRICS, BLOCKS, DESIGNS, TRANSFORMS, CYCLIC, SERIES, &[Interval]],
        |i| paired::distance_covariance(i.get_block(0), i.get_block(1), &i.options);
    distance_correlation: [METRICS, BLOCKS, &[OtherTransform]],
        |i| paired::distance_correlation(i.get_block(0), i.get_block(1), &i.options);
    hsic: [METRICS, BLOCKS, DESIGNS, TRANSFORMS, CYCLIC, SERIES, &[Interval, Adaptive]],
        |i| paired::hsic(i.get_block(0), i.get_block(1), &i.options);
    dhsic: [METRICS, BLOCKS, DESIGNS, TRANSFORMS, &[Serial]], |i| paired::dhsic(i.get_blocks(), &i.options);
    distance_multivariance: [METRICS, BLOCKS, DESIGNS, TRANSFORMS, &[Serial]],
        |i| paired::distance_multivariance(i.get_blocks(), &i.options);
    partial_distance_covariance: [METRICS, BLOCKS, TRANSFORMS, CYCLIC, SERIES, &[NoResamples, Strata]],
        |i| paired::partial_distance_covariance(i.get_block(0), i.get_block(1), i.get_block(2), &i.options);
    conditional_hsic: [&[Baseline, OneColumn, MixedColumns, NoResamples, Approximate, Defaults]], |i| {
        let [x, y, given] = [&i.data[0], &i.data[1], &i.covariates].map(|x| i.to_variables(x));
        paired::conditional_hsic(x, y, given, &i.options)
    };
    energy_distance: [METRICS, BLOCKS, DESIGNS, TRANSFORMS, CYCLIC, &[Interval]],
        |i| equality::energy_distance(&i.get_samples(), &i.options);
    mmd: [METRICS, BLOCKS, DESIGNS, TRANSFORMS, CYCLIC, &[Interval, Adaptive]],
        |i| equality::mmd(&i.get_samples(), &i.options);
    ball_divergence: [METRICS, BLOCKS, DESIGNS],
        |i| equality::ball_divergence(&i.get_samples(), &i.options);
    permanova: [METRICS, BLOCKS, DESIGNS, CYCLIC, &[Approximate]],
        |i| equality::permanova(&i.get_samples(), &Model::default(), &i.options);
    permanova_with_given: [METRICS, BLOCKS, &[NoResamples, Strata, Approximate]], |i| {
        let model = Model { given: Some(i.to_variables(&i.covariates)), ..Model::default() };
        equality::permanova(&i.get_samples(), &model, &i.options)
    };
    distance_matrix: [METRICS, BLOCKS, &[OtherTransform]],
        |i| distkern::distance_matrix(i.get_block(0), &i.options);
    gram_matrix: [METRICS, BLOCKS, &[OtherTransform]], |i| distkern::gram_matrix(i.get_block(0), &i.options);
    screen_columns: [METRICS, TRANSFORMS, &[NoResamples]], |i| screen::columns(
        i.data[0].view(), i.data[1].column(0), &i.create_settings(Test::DistanceCovariance));
    screen_columns_by_groups: [METRICS, TRANSFORMS, &[NoResamples]], |i| screen::columns_by_groups(
        i.data[0].view(), i.case.create_groups(2), &i.create_settings(Test::EnergyDistance));
    screen_pairs: [METRICS, TRANSFORMS, &[NoResamples]],
        |i| screen::pairs(i.data[0].view(), &i.create_settings(Test::DistanceCovariance));
    screen_groups: [METRICS, BLOCKS, TRANSFORMS, &[NoResamples]],
        |i| screen::groups(i.get_block(0), i.case.create_groups(4), Some(0), &i.create_settings(Test::EnergyDistance));
}

/// A batch of a tenth of the reference's rows.
#[divan::bench(args = list_cases(&[&[Baseline, OneColumn, Cosine, OtherTransform, NoResamples, Defaults]]))]
fn reference_test(bencher: Bencher, case: BenchCase) {
    let inputs = BenchInputs::new(case);
    let reference = Reference::energy_distance(inputs.get_block(0), &Options::default()).unwrap();
    let batch = inputs.data[1].slice(s![..case.0 / 10, ..]);
    bencher.bench_local(|| reference.test(batch, &inputs.options).unwrap());
}

fn main() {
    // There are hundreds of cases, and only ratios of 2 or more matter.
    let max_time = std::time::Duration::from_millis(100);
    Divan::default().sample_count(9).max_time(max_time).config_with_args().main();
}
