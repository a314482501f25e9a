//! The public Rust API: views, matrices, typed errors, screens and the monitor.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use distkern::equality::{Samples, ball_divergence, energy_distance, mmd};
use distkern::independence::{dhsic, distance_covariance, distance_multivariance, hsic};
use distkern::ndarray::{Array2, ArrayView2, ShapeBuilder, s};
use distkern::screen::{self, Settings, Test};
use distkern::*;

/// Deterministic pseudo-random rows, from the sine of a quadratic sequence.
fn generate_rows(rows: usize, columns: usize, seed: f64) -> Array2<f64> {
    Array2::from_shape_fn((rows, columns), |(i, k)| {
        (((i * columns + k) as f64 + seed).powi(2) * 0.739).sin()
    })
}

fn compute_naive_distances(x: &Array2<f64>) -> Array2<f64> {
    Array2::from_shape_fn((x.nrows(), x.nrows()), |(i, j)| {
        x.row(i).iter().zip(x.row(j)).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
    })
}

fn compute_naive_median(distances: &Array2<f64>) -> f64 {
    let mut positive: Vec<f64> =
        distances.iter().copied().filter(|&distance| distance > 0.0).collect();
    positive.sort_unstable_by(f64::total_cmp);
    positive[positive.len() / 2 - 1].midpoint(positive[positive.len() / 2])
}

fn create_options() -> Options {
    Options { n_resamples: 299, rng: Rng::Seed(7), ..Options::default() }
}

fn run_tests(x: ArrayView2<f64>, y: ArrayView2<f64>, options: &Options) -> [Result<Outcome>; 7] {
    let samples = Samples::separate([x.reborrow(), y.reborrow()]);
    let three_blocks = [x.reborrow(), y.reborrow(), x.slice(s![..;-1, ..])];
    [
        distance_covariance(x.view(), y.view(), options).map(|result| result.outcome),
        hsic(x.view(), y.view(), options).map(|result| result.outcome),
        dhsic(three_blocks, options).map(|result| result.outcome),
        distance_multivariance(three_blocks, options).map(|result| result.outcome),
        energy_distance(&samples, options).map(|result| result.outcome),
        ball_divergence(&samples, options).map(|result| result.outcome),
        mmd(&samples, options).map(|result| result.outcome),
    ]
}

#[test]
fn matrices_match_naive_formulas() -> Result<()> {
    for columns in [1, 3, 70] {
        let x = generate_rows(37, columns, 0.0);
        let distances = compute_naive_distances(&x);
        let median = compute_naive_median(&distances);
        let assert_entries = |actual: Array2<f64>, transform: &dyn Fn(f64) -> f64| {
            for (actual, &d) in actual.iter().zip(&distances) {
                assert!((actual - transform(d)).abs() <= 1e-13 * transform(d));
            }
        };
        let options = &create_options();
        let root = Block::from(&x).with(Measure { exponent: 0.5, ..Measure::default() });
        let laplacian =
            Block::from(&x).with(Measure { kernel: Kernel::Laplacian, ..Measure::default() });
        assert_entries(distance_matrix(&x, options)?, &|d| d);
        assert_entries(distance_matrix(root, options)?, &f64::sqrt);
        assert_entries(gram_matrix(&x, options)?, &|d| (-(d / median).powi(2) / 2.0).exp());
        assert_entries(gram_matrix(laplacian, options)?, &|d| (-d / median).exp());
    }
    Ok(())
}

#[test]
fn median_is_exact_when_bracket_exceeds_max_memory() -> Result<()> {
    let smooth = generate_rows(3000, 1, 0.0);
    // A subsample of mostly equal rows contains almost no positive distance.
    let sparse = smooth.mapv(|value| if value > 0.9 { value } else { 0.0 });
    for x in [smooth, sparse] {
        let samples = Samples::pooled(&x, Labels::new((0..3000).map(|row| row % 2)));
        let options = Options {
            calibration: Calibration::None,
            max_memory: Some(2_300_000),
            ..create_options()
        };
        let expected = compute_naive_median(&compute_naive_distances(&x));
        assert_eq!(mmd(&samples, &options)?.bandwidth, expected);
    }
    Ok(())
}

#[test]
fn exceedances_are_independent_of_layout_and_instruction_set() {
    for (rows, columns) in [(23, 1), (150, 3), (70, 60)] {
        let x = generate_rows(rows, columns, 0.0);
        let y = generate_rows(rows, columns, 0.3);
        let mut column_major = Array2::zeros(x.dim().f());
        column_major.assign(&x);
        let count_exceedances = |x: ArrayView2<f64>, instruction_set| {
            let options = Options { instruction_set: Some(instruction_set), ..create_options() };
            run_tests(x, y.view(), &options).map(|outcome| outcome.unwrap().exceedances)
        };
        let expected = count_exceedances(x.view(), InstructionSet::Portable);
        assert!(expected.iter().any(|count| (1..299).contains(count)));
        for instruction_set in InstructionSet::available() {
            let actual = count_exceedances(column_major.view(), instruction_set);
            assert_eq!(actual, expected, "{instruction_set:?}");
        }
    }
}

#[test]
fn invalid_inputs_return_typed_errors() {
    let x = generate_rows(30, 2, 0.0);
    let mut y = generate_rows(30, 2, 0.3);
    macro_rules! assert_all_fail {
        ($expected:pat $(, $field:ident: $value:expr)?) => {
            let options = Options { $($field: $value,)? ..create_options() };
            for outcome in run_tests(x.view(), y.view(), &options) {
                assert!(matches!(outcome, Err($expected)), "{outcome:?}");
            }
        };
    }
    assert_all_fail!(Error::Invalid { .. }, n_resamples: 0);
    assert_all_fail!(Error::Memory { limit: 99, .. }, max_memory: Some(99));
    assert_all_fail!(Error::OrbitTooLarge { limit: 299, .. }, calibration: Calibration::Exact);
    assert_all_fail!(Error::RowMismatch { rows: 1, .. }, strata: Some(Labels::new([0])));
    y[[4, 1]] = f64::NAN;
    assert_all_fail!(Error::Missing { place: Place { row: 4, column: Some(1) }, .. });
    y[[4, 1]] = f64::INFINITY;
    assert_all_fail!(Error::Infinite { place: Place { row: 4, .. }, .. });
}

#[test]
fn screen_rows_match_single_calls() -> Result<()> {
    let table = generate_rows(40, 3, 0.0);
    let labels = Labels::new((0..40).map(|row| row / 14));
    let options = Options { stop_after: Some(20), ..create_options() };
    let settings =
        |test| Settings { options: options.clone(), rising: false, ..Settings::new(test) };
    let assert_row_matches = |row: &screen::Row, single: Outcome| {
        assert_eq!(
            (row.statistic, row.pvalue, row.n_resamples),
            (single.statistic, single.pvalue, single.n_resamples)
        );
    };
    let pairs = screen::pairs(table.view(), &settings(Test::Hsic))?;
    assert_eq!(pairs.tests, [(0, 1), (0, 2), (1, 2)]);
    for (&(i, j), row) in pairs.tests.iter().zip(&pairs.rows) {
        assert_row_matches(row, hsic(table.column(i), table.column(j), &options)?.outcome);
    }
    let columns = screen::columns(table.view(), &table, &settings(Test::DistanceCovariance))?;
    let single = distance_covariance(table.column(2), &table, &options)?;
    assert_row_matches(&columns.rows[2], single.outcome);
    let between =
        screen::columns_by_groups(table.view(), labels.clone(), &settings(Test::BallDivergence))?;
    let single = ball_divergence(&Samples::pooled(table.column(1), labels.clone()), &options)?;
    assert_row_matches(&between.rows[1], single.outcome);
    let groups = screen::groups(&table, labels, Some(0), &settings(Test::EnergyDistance))?;
    assert_eq!(groups.tests, [(1, 0), (2, 0)]);
    let samples = Samples::separate([table.slice(s![28.., ..]), table.slice(s![..14, ..])]);
    assert_row_matches(&groups.rows[1], energy_distance(&samples, &options)?.outcome);
    Ok(())
}

#[test]
fn monitor_reports_monotonic_progress_and_cancels_every_test() {
    let x = generate_rows(60, 2, 0.0);
    let y = generate_rows(60, 2, 0.3);
    let events = Arc::new(Mutex::new(Vec::new()));
    let recorder = Arc::clone(&events);
    let monitor = Monitor::new(move |progress| {
        let mut events = recorder.lock().unwrap();
        if progress.stage == Stage::Draws && progress.done > 0 {
            events.push(progress);
            if events.len() % 3 == 0 {
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    });
    let options =
        Options { n_resamples: MAX_RESAMPLES, monitor: Some(monitor), ..create_options() };
    for outcome in run_tests(x.view(), y.view(), &options) {
        assert_eq!(outcome, Err(Error::Cancelled));
    }
    for call in events.lock().unwrap().chunks(3) {
        assert!(call.is_sorted_by_key(|progress| progress.done) && call[0].total == MAX_RESAMPLES);
    }
}

#[test]
fn reference_owns_its_rows_and_is_thread_safe() -> Result<()> {
    let rows = generate_rows(90, 3, 0.0);
    let batch = generate_rows(12, 3, 0.5);
    let options = Options { rng: Rng::Seed(7), n_resamples: 199, ..Options::default() };
    let reference = Arc::new(equality::Reference::mmd(&rows, &options)?);
    let median = compute_naive_median(&compute_naive_distances(&rows));
    let Bandwidth::Fixed(bandwidth) = reference.measure().bandwidth else {
        panic!("expected a fixed bandwidth")
    };
    assert!((bandwidth / median - 1.0).abs() < 1e-14);
    let samples = Samples::separate([rows.view(), batch.view()]).with(reference.measure());
    let single = mmd(&samples, &options)?.outcome;
    drop(rows);
    let threads = [(); 3].map(|()| {
        let reference = Arc::clone(&reference);
        let batch = batch.clone();
        let options = options.clone();
        std::thread::spawn(move || reference.test(&batch, &options))
    });
    for thread in threads {
        let outcome = thread.join().expect("the thread panicked")?.outcome;
        assert_eq!(outcome.exceedances, single.exceedances);
        assert!((outcome.statistic - single.statistic).abs() < 1e-15);
    }
    let distances = compute_naive_distances(&batch);
    assert!(equality::Reference::mmd(Block::distances(distances.view()), &options).is_err());
    let other = Measure { metric: Metric::Cosine, ..Measure::default() };
    assert!(reference.test(Block::from(&batch).with(other), &options).is_err());
    Ok(())
}
