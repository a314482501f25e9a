//! Clustered and serial designs, through the public Rust API.

use distkern::equality::{Samples, energy_distance};
use distkern::independence::distance_covariance;
use distkern::ndarray::{Array1, array};
use distkern::{Error, Labels, Method, Options, Result};

#[test]
fn clustered_energy_uses_distances_between_cluster_distributions() -> Result<()> {
    // The clusters' distance is (1 + 5 + 1 + 3) / 4 - (1 + 2) / 2 = 1, and E is twice that.
    let rows = array![0.0, 2.0, 1.0, 5.0];
    let labels = Labels::new("aabb".chars());
    let options = Options { clusters: Some(labels.clone()), ..Options::default() };
    let result = energy_distance(&Samples::pooled(&rows, labels), &options)?;
    assert_eq!((result.energy[[0, 1]], result.sizes), (2.0, vec![1, 1]));
    let outcome = result.outcome;
    assert_eq!((outcome.n, outcome.n_clusters, outcome.least_pvalue()), (4, Some(2), 1.0));
    Ok(())
}

#[test]
fn serial_test_finds_lag_and_rejects_common_trend() -> Result<()> {
    let noise = |t: usize| ((t * t) as f64).sin();
    let x = Array1::from_shape_fn(200, |t| noise(t + 2));
    let y = Array1::from_shape_fn(200, |t| noise(t).powi(2));
    let options = Options { serial: true, max_lag: 3, ..Options::default() };
    let outcome = distance_covariance(&x, &y, &options)?.outcome;
    assert_eq!((outcome.lag, outcome.pvalue), (Some(2), 7.0 / 200.0));
    assert_eq!(outcome.calibration, Some(Method::Shifts));

    let trend = Array1::<f64>::linspace(0.0, 3.0, 200);
    let error = distance_covariance(&(&x + &trend), &(&y + &trend), &options).err();
    assert!(matches!(error, Some(Error::NotStationary { .. })));
    Ok(())
}
