//! Dense linear algebra on matrices with one row for each row of the data, and Nystrom features.

pub(crate) mod dense;
pub(crate) mod feature_matrix;
pub(crate) mod nystrom;
pub(crate) mod tall_product;
pub(crate) mod vector;
