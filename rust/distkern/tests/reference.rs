//! Real-data fixtures: statistics from the R packages, and counts from a NumPy replay.

use distkern::equality::{Samples, ball_divergence, energy_distance, mmd};
use distkern::independence::{Hsic, dhsic, distance_covariance, distance_multivariance, hsic};
use distkern::ndarray::Array2;
use distkern::{Calibration, InstructionSet, Labels, Options, Outcome, Result, Rng};
use serde_json::{Value, json};

fn read_fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../../fixtures/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

fn load_cases(name: &str) -> Vec<Value> {
    let cases: Vec<Value> = serde_json::from_str(&read_fixture(name)).unwrap();
    assert!(!cases.is_empty());
    cases
}

/// Returns the outcome of `case`, and the other fields of its result as JSON.
fn run_case(case: &Value, options: &Options) -> Result<(Outcome, Value)> {
    let text = read_fixture(case["data"].as_str().unwrap());
    let lines: Vec<Vec<&str>> = text.lines().map(|line| line.split(',').collect()).collect();
    let get_row_bound = |side: usize, default: usize| {
        case["rows"][side].as_u64().map_or(default, |row| row as usize)
    };
    let rows = &lines[1..][get_row_bound(0, 0)..get_row_bound(1, lines.len() - 1)];
    let find_column = |name: &Value| lines[0].iter().position(|&header| name == header).unwrap();
    let read_block = |names: &Value| {
        let shape = (rows.len(), names.as_array().unwrap().len());
        Array2::from_shape_fn(shape, |(row, k)| {
            rows[row][find_column(&names[k])].parse::<f64>().unwrap()
        })
    };
    let test = case["test"].as_str().unwrap();
    if let Some(blocks) = case["blocks"].as_array() {
        let blocks: Vec<_> = blocks.iter().map(read_block).collect();
        let with_bandwidths =
            |result: Hsic| (result.outcome, json!({"bandwidths": result.bandwidths}));
        return match test {
            "distance_covariance" => {
                let result = distance_covariance(&blocks[0], &blocks[1], options)?;
                let fields = json!({
                    "dcov": result.dcov, "dcor": result.dcor, "dcor2_unbiased": result.dcor2_unbiased,
                    "dvar_x": result.dvar_x, "dvar_y": result.dvar_y,
                });
                Ok((result.outcome, fields))
            }
            "hsic" => hsic(&blocks[0], &blocks[1], options).map(with_bandwidths),
            "dhsic" => dhsic(&blocks, options).map(with_bandwidths),
            "distance_multivariance" => {
                Ok((distance_multivariance(&blocks, options)?.outcome, json!({})))
            }
            _ => panic!("unknown independence test: {test}"),
        };
    }
    let pooled = read_block(&case["columns"]);
    let labels = Labels::new(rows.iter().map(|row| row[find_column(&case["groups"])]));
    let samples = Samples::pooled(&pooled, labels);
    let outcome = match test {
        "energy_distance" => energy_distance(&samples, options)?.outcome,
        "ball_divergence" => ball_divergence(&samples, options)?.outcome,
        "mmd" => mmd(&samples, options)?.outcome,
        _ => panic!("unknown equality test: {test}"),
    };
    Ok((outcome, json!({})))
}

fn flatten_numbers(value: &Value) -> Vec<f64> {
    let Some(values) = value.as_array() else { return vec![value.as_f64().unwrap()] };
    values.iter().flat_map(flatten_numbers).collect()
}

#[test]
fn statistics_match_r_packages() -> Result<()> {
    for case in load_cases("peer_values.json") {
        let (outcome, mut fields) =
            run_case(&case, &Options { calibration: Calibration::None, ..Options::default() })?;
        fields["statistic"] = outcome.statistic.into();
        for (name, expected) in case["expect"].as_object().unwrap() {
            let actual = flatten_numbers(&fields[name]);
            let expected = flatten_numbers(expected);
            assert_eq!(actual.len(), expected.len());
            for (actual, expected) in actual.iter().zip(expected) {
                let tolerance = 1e-10 * expected.abs();
                assert!((actual - expected).abs() <= tolerance, "{name} = {actual} in {case}");
            }
        }
    }
    Ok(())
}

#[test]
fn seeded_counts_match_numpy_replay_for_all_instruction_sets_and_workers() -> Result<()> {
    for case in load_cases("replay_counts.json") {
        for (instruction_set, workers) in
            InstructionSet::available().flat_map(|set| [(set, 1), (set, 2)])
        {
            let options = Options {
                calibration: Calibration::MonteCarlo,
                n_resamples: case["n_resamples"].as_u64().unwrap(),
                rng: Rng::Seed(case["seed"].as_u64().unwrap().into()),
                instruction_set: Some(instruction_set),
                workers: Some(workers),
                ..Options::default()
            };
            let (outcome, _) = run_case(&case, &options)?;
            assert_eq!(case["exceedances"], outcome.exceedances, "{instruction_set:?}: {case}");
        }
    }
    Ok(())
}
