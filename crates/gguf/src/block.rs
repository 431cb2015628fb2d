//! The quantised types, which all follow one formula.
//!
//! A *block* has one or two f16 factors, and is cut into *groups* of weights. Each weight is a
//! *code* of a few bits, which stands for an integer *level*:
//!
//! ```text
//! weight = scale · (group's scale − scale_zero) · level  +  offset · group's offset
//! ```
//!
//! A [`Scheme`] gives a type's sizes, and reads its bytes into a [`Block`]. The decoder here and
//! the kernels elsewhere need to know nothing else about it.

use half::f16;

/// The most weights in a block.
pub const MAX_LEN: usize = 256;
/// The most groups in a block.
pub const MAX_GROUPS: usize = 16;

/// What the codes stand for.
#[derive(Debug, Clone, Copy)]
pub enum Levels {
    /// The code minus this.
    Above(u8),
    /// The entry that the code picks.
    Table(&'static [i8; 16]),
}

/// One quantised type.
#[derive(Debug, Clone, Copy)]
pub struct Scheme {
    /// The weights in a block.
    pub len: usize,
    /// The weights in a group.
    pub group: usize,
    /// The width of a code.
    pub bits: usize,
    /// What the codes stand for.
    pub levels: Levels,
    /// The width of a group's scale and offset. With none, a block is one group and both are 1.
    pub scale_bits: usize,
    /// What is taken from a group's scale.
    pub scale_zero: u8,
    /// Whether the formula has its second term.
    pub offsets: bool,
    /// Sets the fields that this type uses. Panics on fewer bytes than a block's.
    pub read: fn(&[u8], &mut Block),
}

/// The fields of a block, each in a byte of its own.
#[derive(Debug, Clone)]
pub struct Block {
    /// The factor of the groups' scales.
    pub scale: f16,
    /// The factor of the groups' offsets.
    pub offset: f16,
    /// One for each group.
    pub scales: [u8; MAX_GROUPS],
    /// One for each group.
    pub offsets: [u8; MAX_GROUPS],
    /// One for each weight.
    pub codes: [u8; MAX_LEN],
}

impl Default for Block {
    fn default() -> Self {
        let ones = [1; MAX_GROUPS];
        Self { scale: f16::ZERO, offset: f16::ZERO, scales: ones, offsets: ones, codes: [0; _] }
    }
}

impl Scheme {
    /// Writes a block's weights. Every product is exact in f32, so only the sum rounds.
    pub fn decode(&self, block: &Block, weights: &mut [f32]) {
        let groups = block.codes.chunks(self.group).zip(weights.chunks_mut(self.group));
        for (group, (codes, weights)) in groups.enumerate() {
            let steps = f32::from(block.scales[group]) - f32::from(self.scale_zero);
            let scale = block.scale.to_f32() * steps;
            let offset = block.offset.to_f32() * f32::from(block.offsets[group]);
            for (weight, &code) in weights.iter_mut().zip(codes) {
                let level = match self.levels {
                    Levels::Above(zero) => f32::from(code) - f32::from(zero),
                    Levels::Table(levels) => f32::from(levels[usize::from(code & 15)]),
                };
                *weight = if self.offsets { scale * level + offset } else { scale * level };
            }
        }
    }
}

/// Spreads bytes out into fields of `WIDTH` bits. Each run of `RUN` bytes holds the next `RUN`
/// fields in its lowest bits, the `RUN` after them in the bits above, and so on. With a `SHIFT`,
/// the fields become the upper bits of what `fields` already has.
#[inline(always)]
fn spread<const RUN: usize, const WIDTH: usize, const SHIFT: usize>(
    bytes: &[u8],
    fields: &mut [u8],
) {
    let fields = fields.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / WIDTH);
    for (&run, fields) in bytes.as_chunks::<RUN>().0.iter().zip(fields) {
        for (place, fields) in fields.iter_mut().enumerate() {
            for (field, byte) in fields.iter_mut().zip(run) {
                let bits = (byte >> (place * WIDTH)) & ((1 << WIDTH) - 1);
                *field = if SHIFT == 0 { bits } else { *field | bits << SHIFT };
            }
        }
    }
}

/// Turns two's complement bytes into codes above 128.
#[inline(always)]
fn raise(bytes: &[u8], codes: &mut [u8]) {
    codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte ^ 128);
}

#[inline(always)]
fn half(bytes: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]])
}

pub(crate) const Q4_0: Scheme = Scheme {
    len: 32,
    group: 32,
    bits: 4,
    levels: Levels::Above(8),
    scale_bits: 0,
    scale_zero: 0,
    offsets: false,
    read: |bytes, block| {
        block.scale = half(bytes, 0);
        spread::<16, 4, 0>(&bytes[2..18], &mut block.codes);
    },
};

pub(crate) const Q4_1: Scheme = Scheme {
    levels: Levels::Above(0),
    offsets: true,
    read: |bytes, block| {
        (block.scale, block.offset) = (half(bytes, 0), half(bytes, 2));
        spread::<16, 4, 0>(&bytes[4..20], &mut block.codes);
    },
    ..Q4_0
};

pub(crate) const Q5_0: Scheme = Scheme {
    bits: 5,
    levels: Levels::Above(16),
    read: |bytes, block| {
        block.scale = half(bytes, 0);
        spread::<16, 4, 0>(&bytes[6..22], &mut block.codes);
        spread::<1, 1, 4>(&bytes[2..6], &mut block.codes);
    },
    ..Q4_0
};

pub(crate) const Q5_1: Scheme = Scheme {
    bits: 5,
    read: |bytes, block| {
        (block.scale, block.offset) = (half(bytes, 0), half(bytes, 2));
        spread::<16, 4, 0>(&bytes[8..24], &mut block.codes);
        spread::<1, 1, 4>(&bytes[4..8], &mut block.codes);
    },
    ..Q4_1
};

pub(crate) const Q8_0: Scheme = Scheme {
    bits: 8,
    levels: Levels::Above(128),
    read: |bytes, block| {
        block.scale = half(bytes, 0);
        raise(&bytes[2..34], &mut block.codes);
    },
    ..Q4_0
};

pub(crate) const Q2_K: Scheme = Scheme {
    len: 256,
    group: 16,
    bits: 2,
    levels: Levels::Above(0),
    scale_bits: 4,
    scale_zero: 0,
    offsets: true,
    read: |bytes, block| {
        (block.scale, block.offset) = (half(bytes, 80), -half(bytes, 82));
        for (group, both) in bytes[..16].iter().enumerate() {
            (block.scales[group], block.offsets[group]) = (both & 15, both >> 4);
        }
        spread::<32, 2, 0>(&bytes[16..80], &mut block.codes);
    },
};

pub(crate) const Q3_K: Scheme = Scheme {
    len: 256,
    group: 16,
    bits: 3,
    levels: Levels::Above(4),
    scale_bits: 6,
    scale_zero: 32,
    offsets: false,
    read: |bytes, block| {
        block.scale = half(bytes, 108);
        spread::<8, 4, 0>(&bytes[96..104], &mut block.scales);
        spread::<4, 2, 4>(&bytes[104..108], &mut block.scales);
        spread::<32, 2, 0>(&bytes[32..96], &mut block.codes);
        spread::<32, 1, 2>(&bytes[..32], &mut block.codes);
    },
};

/// The 16 bytes that start a Q4_K or a Q5_K block. The scales and offsets of the first four groups
/// have a byte each, whose top two bits complete the nibbles of the last four.
#[inline(always)]
fn read_six_bit_scales(bytes: &[u8], block: &mut Block) {
    (block.scale, block.offset) = (half(bytes, 0), -half(bytes, 2));
    for group in 0..4 {
        let (scale, offset, nibbles) = (bytes[4 + group], bytes[8 + group], bytes[12 + group]);
        (block.scales[group], block.offsets[group]) = (scale & 63, offset & 63);
        block.scales[4 + group] = (scale >> 6) << 4 | nibbles & 15;
        block.offsets[4 + group] = (offset >> 6) << 4 | nibbles >> 4;
    }
}

pub(crate) const Q4_K: Scheme = Scheme {
    len: 256,
    group: 32,
    bits: 4,
    levels: Levels::Above(0),
    scale_bits: 6,
    scale_zero: 0,
    offsets: true,
    read: |bytes, block| {
        read_six_bit_scales(&bytes[..16], block);
        spread::<32, 4, 0>(&bytes[16..144], &mut block.codes);
    },
};

pub(crate) const Q5_K: Scheme = Scheme {
    bits: 5,
    read: |bytes, block| {
        read_six_bit_scales(&bytes[..16], block);
        spread::<32, 4, 0>(&bytes[48..176], &mut block.codes);
        spread::<32, 1, 4>(&bytes[16..48], &mut block.codes);
    },
    ..Q4_K
};

pub(crate) const Q6_K: Scheme = Scheme {
    len: 256,
    group: 16,
    bits: 6,
    levels: Levels::Above(32),
    scale_bits: 8,
    scale_zero: 128,
    offsets: false,
    read: |bytes, block| {
        block.scale = half(bytes, 208);
        raise(&bytes[192..208], &mut block.scales);
        spread::<64, 4, 0>(&bytes[..128], &mut block.codes);
        spread::<32, 2, 4>(&bytes[128..192], &mut block.codes);
    },
};

const IQ4_LEVELS: Levels =
    Levels::Table(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);

pub(crate) const IQ4_NL: Scheme = Scheme { levels: IQ4_LEVELS, ..Q4_0 };

pub(crate) const IQ4_XS: Scheme = Scheme {
    len: 256,
    group: 32,
    bits: 4,
    levels: IQ4_LEVELS,
    scale_bits: 6,
    scale_zero: 32,
    offsets: false,
    read: |bytes, block| {
        block.scale = half(bytes, 0);
        spread::<1, 4, 0>(&bytes[4..8], &mut block.scales);
        spread::<1, 2, 4>(&bytes[2..4], &mut block.scales);
        spread::<16, 4, 0>(&bytes[8..136], &mut block.codes);
    },
};
