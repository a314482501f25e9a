//! Points on a circle are uncorrelated but dependent, and two circles differ in distribution.

use distkern::equality::{Samples, energy_distance};
use distkern::independence::distance_covariance;
use distkern::ndarray::Array2;
use distkern::{Options, Rng};

fn main() -> distkern::Result<()> {
    let circle = Array2::from_shape_fn((300, 2), |(row, axis)| {
        let (sine, cosine) = (row as f64).sin_cos();
        [cosine, sine][axis]
    });
    let options = Options { rng: Rng::Seed(7), ..Options::default() };

    let result = distance_covariance(circle.column(0), circle.column(1), &options)?;
    println!("x and y: dCor = {:.3}, p = {}", result.dcor, result.outcome.pvalue);

    let larger = &circle * 1.3;
    let result = energy_distance(&Samples::separate([circle.view(), larger.view()]), &options)?;
    println!("two circles: E = {:.3}, p = {}", result.energy[[0, 1]], result.outcome.pvalue);
    Ok(())
}
