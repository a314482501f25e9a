//! Sums, over pairs of rows, of a product of permuted matrices.

mod coordinates;
mod f32_entries;
mod factor;
mod influence;
mod inner_products;
mod multiway;
mod prefix_sum_tree;
mod stored_matrices;
#[cfg(test)]
mod tests;
mod tiled;
mod two_block;

pub(crate) use factor::{ProductFactor, ProductForm};
pub(crate) use multiway::{MultiwayProduct, RowTerm};
pub(crate) use two_block::TwoBlockProduct;
