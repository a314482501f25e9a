//! Bit-sliced labelings: one bit for each resample, so one load reads a row's labels in many.

use super::batch::PermutationBatch;
use crate::error::Result;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::{LANES, prefetch, vectorized};

/// The resamples in one [`BitsetWord`].
pub(crate) const RESAMPLES_PER_WORD: usize = 128;
/// The resamples in a full block. One row's bits in one plane then fill a cache line.
pub(crate) const RESAMPLES_PER_BLOCK: usize = 4 * RESAMPLES_PER_WORD;
const ROWS_PER_TASK: usize = 1024;

/// One bit for each resample of a word, or of a full block.
pub(crate) type BitsetWord = [u16; RESAMPLES_PER_WORD / LANES];
pub(crate) type BitsetBlock = [u16; RESAMPLES_PER_BLOCK / LANES];

/// Each row's label in a block of resamples. A bit plane holds one binary digit of the labels.
pub(crate) struct PackedLabels {
    /// Indexed by row, then plane, then word.
    bits: AlignedBuffer<BitsetWord>,
    plane_count: usize,
    pub resample_count: usize,
}

impl PackedLabels {
    /// The number of planes that `label_count` distinct labels require.
    pub fn count_planes(label_count: usize) -> usize {
        (label_count.max(2) - 1).ilog2() as usize + 1
    }

    pub fn estimate_bytes(n: usize, plane_count: usize, resample_count: usize) -> usize {
        n * resample_count.div_ceil(RESAMPLES_PER_WORD) * plane_count * size_of::<BitsetWord>()
    }

    /// Allocates `resample_count` labelings of `n` rows, to be filled by [`Self::pack_labelings`].
    pub fn new(
        ctx: &ExecutionContext,
        n: usize,
        plane_count: usize,
        resample_count: usize,
    ) -> Result<Self> {
        let word_count = resample_count.div_ceil(RESAMPLES_PER_WORD);
        let bits = AlignedBuffer::new_reserved(ctx, n * word_count * plane_count)?;
        Ok(Self { bits, plane_count, resample_count })
    }

    pub fn word_count(&self) -> usize {
        self.resample_count.div_ceil(RESAMPLES_PER_WORD)
    }

    pub fn plane_count(&self) -> usize {
        self.plane_count
    }

    /// The bits of a full block, indexed by row and then plane.
    pub(crate) fn as_blocks_mut(&mut self) -> &mut [BitsetBlock] {
        bytemuck::cast_slice_mut(&mut self.bits)
    }

    /// Stores `labelings` from the resample index `start` on, which is a multiple of `LANES`.
    pub fn pack_labelings(
        &mut self,
        ctx: &ExecutionContext,
        start: usize,
        labelings: PermutationBatch,
    ) -> Result<()> {
        let plane_count = self.plane_count;
        let word_count = self.word_count();
        let stride = word_count * plane_count;
        let cost_ns = 0.2 * (labelings.len() * plane_count * self.bits.len() / stride) as f64;
        let tasks = self.bits.chunks_mut(ROWS_PER_TASK * stride).enumerate();
        ctx.map_parallel(tasks, cost_ns, |ctx, (task, bits)| {
            let mut masks = [0u32; ROWS_PER_TASK];
            let masks = &mut masks[..bits.len() / stride];
            for (chunk, index) in labelings.split_chunks(LANES).zip((start..).step_by(LANES)) {
                for plane in 0..plane_count {
                    masks.fill(0);
                    vectorized!(ctx.simd_level, _simd => for (lane, labels) in chunk.iter().enumerate() {
                        for (mask, label) in masks.iter_mut().zip(&labels[task * ROWS_PER_TASK..]) {
                            *mask |= (label >> plane & 1) << lane;
                        }
                    });
                    let words = bits[plane * word_count + index / RESAMPLES_PER_WORD..].iter_mut();
                    for (word, &mask) in words.step_by(stride).zip(&*masks) {
                        word[index % RESAMPLES_PER_WORD / LANES] = mask as u16;
                    }
                }
            }
            Ok(())
        })?;
        Ok(())
    }

    /// The two-group labelings `label > threshold`.
    pub fn binarize_labels(&self, ctx: &ExecutionContext, threshold: u32) -> Result<Self> {
        let word_count = self.word_count();
        let stride = word_count * self.plane_count;
        let mut binary = Self::new(ctx, self.bits.len() / stride, 1, self.resample_count)?;
        let outputs = binary.bits.chunks_mut(ROWS_PER_TASK * word_count);
        let tasks = outputs.zip(self.bits.chunks(ROWS_PER_TASK * stride));
        ctx.map_parallel(tasks, self.bits.len() as f64, |_, (output, bits)| {
            for (output, row) in output.chunks_exact_mut(word_count).zip(bits.chunks_exact(stride))
            {
                for (word, output) in output.iter_mut().enumerate() {
                    // A bit-serial comparison, from the least significant digit up.
                    *output =
                        (0..self.plane_count).fold(BitsetWord::default(), |is_above, plane| {
                            let bits = row[plane * word_count + word];
                            match threshold >> plane & 1 {
                                1 => std::array::from_fn(|k| is_above[k] & bits[k]),
                                _ => std::array::from_fn(|k| is_above[k] | bits[k]),
                            }
                        });
                }
            }
            Ok(())
        })?;
        Ok(binary)
    }

    /// Copies the word at index `word` of each of `rows`, plane by plane.
    #[inline(always)]
    pub fn gather_rows<const ROWS: usize>(
        &self,
        rows: &[u32],
        word: usize,
        planes: &mut [[BitsetWord; ROWS]],
    ) {
        let stride = self.word_count() * self.plane_count;
        for (plane, output) in planes.iter_mut().enumerate() {
            let bits = &self.bits[plane * self.word_count() + word..];
            let pairs = output.iter_mut().zip(rows);
            pairs.for_each(|(word, &row)| *word = bits[row as usize * stride]);
        }
    }

    /// Copies the bits of `rows` in a full block, row by row, to the front of `output`.
    #[inline(always)]
    pub fn gather_block_rows<'g>(
        &self,
        rows: &[u32],
        output: &'g mut [BitsetBlock],
    ) -> &'g [BitsetBlock] {
        let bits: &[BitsetBlock] = bytemuck::cast_slice(&self.bits);
        let plane_count = self.plane_count;
        for plane in 0..plane_count {
            for (index, &row) in rows.iter().enumerate() {
                output[index * plane_count + plane] = bits[row as usize * plane_count + plane];
            }
        }
        &output[..rows.len() * plane_count]
    }

    /// For each row of the gathered `planes`, sets the bits of the resamples in which it has `label`.
    #[inline(always)]
    pub fn mask_label<const ROWS: usize>(
        planes: &[[BitsetWord; ROWS]],
        label: u32,
        masks: &mut [BitsetWord; ROWS],
    ) {
        let masks = masks.as_flattened_mut();
        masks.fill(u16::MAX);
        for (plane, bits) in planes.iter().enumerate() {
            let flip = if label >> plane & 1 == 1 { 0 } else { u16::MAX };
            masks.iter_mut().zip(bits.as_flattened()).for_each(|(mask, bits)| *mask &= bits ^ flip);
        }
    }

    #[inline(always)]
    pub fn prefetch_rows(&self, rows: &[u32]) {
        let bits = &self.bits[..];
        let stride = self.word_count() * self.plane_count;
        for offset in (0..stride).step_by(64 / size_of::<BitsetWord>()) {
            rows.iter().for_each(|&row| prefetch(bits, row as usize * stride + offset));
        }
    }

    /// The label of `row` in the resample at index `resample`.
    #[inline(always)]
    pub fn get_label(&self, row: u32, resample: usize) -> u32 {
        let word_count = self.word_count();
        let words = &self.bits
            [row as usize * word_count * self.plane_count + resample / RESAMPLES_PER_WORD..];
        (0..self.plane_count)
            .map(|plane| {
                let mask = words[plane * word_count][resample % RESAMPLES_PER_WORD / LANES];
                u32::from(mask >> (resample % LANES) & 1) << plane
            })
            .sum()
    }

    /// The labels of `rows` in the resample at index `resample`.
    pub fn unpack_labels(&self, rows: &[u32], resample: usize) -> Vec<u32> {
        rows.iter().map(|&row| self.get_label(row, resample)).collect()
    }
}
