//! NumPy's PCG64 generator: seeding, scalar and vectorized 32-bit output, and bounded integers.

use fearless_simd::u64x8;
use rand_pcg::Pcg64;

use crate::simd::*;

/// A position in a PCG64 stream, in the terms of NumPy's `bit_generator.state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    /// The generator's 128-bit state.
    pub state: u128,
    /// Its odd increment.
    pub increment: u128,
    /// Whether `uinteger` is the next 32-bit output.
    pub has_uint32: bool,
    /// The high half of the last output.
    pub uinteger: u32,
}

/// A multiplicative hash whose `constant` is multiplied by `multiplier` at every call.
fn create_hasher(mut constant: u32, multiplier: u32) -> impl FnMut(u32) -> u32 {
    move |word| {
        let mixed = word ^ constant;
        constant = constant.wrapping_mul(multiplier);
        xor_shift(mixed.wrapping_mul(constant))
    }
}

fn xor_shift(word: u32) -> u32 {
    word ^ word >> 16
}

/// The state of `numpy.random.default_rng(seed)`. `SeedSequence` is O'Neill's `seed_seq_fe` with a
/// pool of four words.
pub(super) fn seed_stream(seed: u128) -> Stream {
    let mut hash = create_hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool: [u32; 4] = std::array::from_fn(|k| hash((seed >> (32 * k)) as u32));
    for source in 0..4 {
        for target in (0..4).filter(|&target| target != source) {
            let hashed = hash(pool[source]).wrapping_mul(0x4973_f715);
            pool[target] = xor_shift(pool[target].wrapping_mul(0xca01_f9dd).wrapping_sub(hashed));
        }
    }
    let mut hash = create_hasher(0x8b51_f9dd, 0x58f3_8ded);
    let mut generate_u128 = || {
        let [a, b, c, d] = pool.map(|word| u128::from(hash(word)));
        b << 96 | a << 64 | d << 32 | c
    };
    let generator = Pcg64::new(generate_u128(), generate_u128());
    let state = generator.state();
    let increment = generator.stream() << 1 | 1;
    Stream { state, increment, has_uint32: false, uinteger: 0 }
}

/// The stream as 32-bit words, low half first.
///
/// The latency of a step dominates, so two successive states each advance by two steps at a time,
/// which lets their multiplications overlap.
#[derive(Clone, Copy)]
pub(crate) struct Pcg64U32Stream {
    /// The states of the previous output and of the next one.
    states: [u128; 2],
    two_steps: LcgJump,
    increment: u128,
    /// The high half of the previous output, and whether it is still unconsumed.
    high: u32,
    has_pending: bool,
}

fn advance_generator(state: u128, increment: u128, steps: u128) -> u128 {
    let mut generator = Pcg64::from_state(state, increment >> 1);
    generator.advance(steps);
    generator.state()
}

impl Pcg64U32Stream {
    pub fn new(stream: Stream) -> Self {
        let advance = |steps: u128, state: u128| advance_generator(state, stream.increment, steps);
        let addend = advance(2, 0);
        Self {
            states: [stream.state, advance(1, stream.state)],
            two_steps: LcgJump { multiplier: advance(2, 1).wrapping_sub(addend), addend },
            increment: stream.increment | 1,
            high: stream.uinteger,
            has_pending: stream.has_uint32,
        }
    }

    pub fn get_position(&self) -> Stream {
        let Self { states: [state, _], increment, high, has_pending, .. } = *self;
        Stream { state, increment, has_uint32: has_pending, uinteger: high }
    }

    /// The stream after `PCG64.advance(steps)`.
    pub fn advance_by(&self, steps: u128) -> Self {
        let state = advance_generator(self.states[0], self.increment, steps);
        Self::new(Stream { state, increment: self.increment, has_uint32: false, uinteger: 0 })
    }

    #[inline(always)]
    fn next_output(&mut self) -> u64 {
        let [last, state] = self.states;
        self.states = [state, self.two_steps.advance_state(last)];
        // O'Neill's XSL RR output function.
        ((state >> 64) as u64 ^ state as u64).rotate_right((state >> 122) as u32)
    }

    /// Passes words to `consumer` until it returns false.
    #[inline(always)]
    pub(super) fn consume_words(&mut self, mut consumer: impl FnMut(u32) -> bool) {
        if std::mem::take(&mut self.has_pending) && !consumer(self.high) {
            return;
        }
        loop {
            let output = self.next_output();
            self.high = (output >> 32) as u32;
            self.has_pending = !consumer(output as u32);
            if self.has_pending || !consumer(self.high) {
                return;
            }
        }
    }

    /// The unconsumed half of the previous output, if any.
    #[inline(always)]
    pub(super) fn take_pending(&mut self) -> Option<u32> {
        std::mem::take(&mut self.has_pending).then_some(self.high)
    }

    /// Passes vectors of sixteen words to `consumer` until it returns false. No word may be
    /// pending.
    #[inline(always)]
    pub(super) fn consume_vectors<S: Simd>(
        &mut self,
        simd: S,
        mut consumer: impl FnMut(u32x16<S>) -> bool,
    ) {
        let mut lanes = VectorizedPcg64::new(simd, self.states, self.two_steps);
        loop {
            let words = lanes.next_words();
            if !consumer(words) {
                self.states = lanes.get_states();
                self.high = words[LANES - 1];
                return;
            }
        }
    }

    /// `Generator.integers(bound)`, for a bound of 2 or more, by Lemire's multiplication.
    pub fn sample_below(&mut self, bound: u32) -> u32 {
        let threshold = bound.wrapping_neg() % bound;
        let mut product = 0;
        self.consume_words(|word| {
            product = u64::from(word) * u64::from(bound);
            (product as u32) < threshold
        });
        (product >> 32) as u32
    }

    /// `Generator.integers(bound, size=N)`, for a bound of 2 or more.
    #[inline(always)]
    pub fn fill_below<S: Simd, const N: usize>(
        &mut self,
        simd: S,
        bound: u32,
        output: &mut [u32; N],
    ) {
        self.fill_words(simd, output);
        let threshold = bound.wrapping_neg() % bound;
        let mut accepted_count = N;
        let mut min_remainder = u32::MAX;
        for word in &*output {
            min_remainder = min_remainder.min(word.wrapping_mul(bound));
        }
        if min_remainder < threshold {
            accepted_count = 0;
            for k in 0..N {
                output[accepted_count] = output[k];
                accepted_count += usize::from(output[k].wrapping_mul(bound) >= threshold);
            }
        }
        for word in &mut *output {
            *word = ((u64::from(*word) * u64::from(bound)) >> 32) as u32;
        }
        output[accepted_count..].fill_with(|| self.sample_below(bound));
    }

    #[inline(always)]
    fn fill_words<S: Simd>(&mut self, simd: S, words: &mut [u32]) {
        let mut filled = 0;
        if VectorizedPcg64::<S>::IS_FASTER && words.len() > LANES {
            if let Some(word) = self.take_pending() {
                words[0] = word;
                filled = 1;
            }
            self.consume_vectors(
                simd,
                #[inline(always)]
                |vector| {
                    vector.store_slice(&mut words[filled..][..LANES]);
                    filled += LANES;
                    filled + LANES <= words.len()
                },
            );
        }
        if filled < words.len() {
            self.consume_words(
                #[inline(always)]
                |word| {
                    words[filled] = word;
                    filled += 1;
                    filled < words.len()
                },
            );
        }
    }
}

const LOW_HALF: u64 = u32::MAX as u64;

/// Several steps of the linear congruential generator as one affine map.
#[derive(Clone, Copy)]
pub(super) struct LcgJump {
    pub multiplier: u128,
    pub addend: u128,
}

impl LcgJump {
    #[inline(always)]
    pub fn advance_state(self, state: u128) -> u128 {
        state.wrapping_mul(self.multiplier).wrapping_add(self.addend)
    }

    #[inline(always)]
    fn double_steps(self) -> Self {
        let multiplier = self.multiplier.wrapping_mul(self.multiplier);
        Self { multiplier, addend: self.advance_state(self.addend) }
    }
}

/// Eight successive states in a vector, which give sixteen words a step. Two such vectors
/// alternate, so that their multiplications overlap.
pub(super) struct VectorizedPcg64<S: Simd> {
    /// The low and high halves of the states of the previous outputs, and of the next two vectors.
    last: [u64x8<S>; 2],
    next: [[u64x8<S>; 2]; 2],
    sixteen_steps: LcgJump,
}

impl<S: Simd> VectorizedPcg64<S> {
    /// Narrower vectors have no 64-bit multiplication, and are no faster than scalar code.
    pub const IS_FASTER: bool = S::f32s::LEN == LANES;

    /// Continues from the states of the `last` output and the `next` one.
    #[inline(always)]
    pub fn new(simd: S, [last, next]: [u128; 2], two_steps: LcgJump) -> Self {
        let mut states = [last, next];
        let [mut low, mut high] = [[0; 16]; 2];
        for lane in 0..16 {
            (low[lane], high[lane]) = (states[1] as u64, (states[1] >> 64) as u64);
            states = [states[1], two_steps.advance_state(states[0])];
        }
        Self {
            last: [u64x8::splat(simd, last as u64), u64x8::splat(simd, (last >> 64) as u64)],
            next: [
                [u64x8::from_slice(simd, &low[..8]), u64x8::from_slice(simd, &high[..8])],
                [u64x8::from_slice(simd, &low[8..]), u64x8::from_slice(simd, &high[8..])],
            ],
            sixteen_steps: two_steps.double_steps().double_steps().double_steps(),
        }
    }

    /// The current values of the two states that [`Self::new`] takes.
    #[inline(always)]
    pub fn get_states(&self) -> [u128; 2] {
        let (last, next) = (self.last, self.next[0]);
        [
            u128::from(last[1][7]) << 64 | u128::from(last[0][7]),
            u128::from(next[1][0]) << 64 | u128::from(next[0][0]),
        ]
    }

    #[inline(always)]
    pub fn next_words(&mut self) -> u32x16<S> {
        let [low, high] = self.next[0];
        let LcgJump { multiplier, addend } = self.sixteen_steps;
        let (m_low, m_high) = (multiplier as u64, (multiplier >> 64) as u64);
        // The low halves' product, plus the addend's low half, in 32-bit limbs. No sum overflows: a
        // product of two limbs plus two more limbs fits in 64 bits.
        let [a, b] = [low & LOW_HALF, low >> 32];
        let [c, d] = [m_low & LOW_HALF, m_low >> 32];
        let first = a * c + (addend as u64 & LOW_HALF);
        let cross = b * c + (first >> 32) + (addend as u64 >> 32);
        let second = a * d + (cross & LOW_HALF);
        let carry = b * d + (cross >> 32) + (second >> 32);
        let advanced_states = [
            (second << 32) | (first & LOW_HALF),
            carry + low * m_high + high * m_low + (addend >> 64) as u64,
        ];
        self.last = self.next[0];
        self.next = [self.next[1], advanced_states];
        // O'Neill's XSL RR output function.
        let xored = high ^ low;
        let rotation = high >> 58;
        ((xored >> rotation) | (xored << ((!rotation + 1) & 63))).bitcast()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The largest bound rejects a quarter of all words.
    #[test]
    fn fill_below_matches_repeated_sample_below() -> crate::Result<()> {
        for set in InstructionSet::available() {
            let level = InstructionSet::resolve_level(Some(set))?;
            let mut rng = Pcg64U32Stream::new(seed_stream(3));
            let mut output = [0; 64];
            let mut scalar = rng;
            for bound in [2, 10_000, 1 << 20, 3 << 30].repeat(10) {
                vectorized!(level, simd => rng.fill_below(simd, bound, &mut output));
                assert_eq!(output, [(); 64].map(|()| scalar.sample_below(bound)));
                assert_eq!(rng.get_position(), scalar.get_position());
            }
        }
        Ok(())
    }
}
