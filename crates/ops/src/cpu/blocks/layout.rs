//! Where the fields of a block lie in a panel, and how its products are summed.
//!
//! A panel holds one row in each lane, block after block, in the file's own number of bits:
//!
//! 1. the lanes' scales as f16, and then their offsets if the type has any: half a vector each;
//! 2. the groups' scales and then their offsets, as one run of [`Planes`];
//! 3. the codes, as a run of [`Planes`] for each [`SLICE`].

use headspan_gguf::Encoding;
use headspan_gguf::block::{Levels, Scheme};
use headspan_simd::bytes::Products;

/// The weights that meet one scale of an input. Every block is a whole number of these.
pub(super) const SLICE: usize = 32;
/// A *quad* is four neighbouring bytes of a row or of an input, which fill one lane.
pub(super) const SLICE_QUADS: usize = SLICE / 4;

/// The number of quantised types.
pub(super) const TYPES: usize = 12;

/// A run of quads whose bytes have `low + high` bits. Each of the two *planes* has a width that
/// divides 8, and stacks successive quads in the bytes of a word, so a shift and a mask extract one.
#[derive(Debug, Clone, Copy)]
pub(super) struct Planes {
    pub(super) quads: usize,
    low: usize,
    high: usize,
}

/// Some bits of every byte of a quad.
#[derive(Debug, Clone, Copy)]
pub(super) struct Field {
    /// The word of the run that holds them.
    pub(super) word: usize,
    /// Where they start in that word's bytes.
    pub(super) stored_at: u32,
    /// Where they start in the quad's bytes.
    pub(super) used_at: u32,
    /// Their places in the quad. It is zero if the plane is not there.
    pub(super) mask: u32,
}

impl Planes {
    const fn new(values: usize, bits: usize) -> Self {
        let low = if bits == 0 { 0 } else { 1 << bits.ilog2() };
        assert!(bits == low || (bits - low).is_power_of_two());
        Self { quads: values / 4, low, high: bits - low }
    }

    /// The words that a lane takes.
    #[inline(always)]
    pub(super) const fn words(self) -> usize {
        (self.quads * self.low).div_ceil(8) + (self.quads * self.high).div_ceil(8)
    }

    /// The low and the high bits of a quad.
    #[inline(always)]
    pub(super) const fn fields(self, quad: usize) -> [Field; 2] {
        #[inline(always)]
        const fn field(first_word: usize, bit: usize, width: usize, used_at: usize) -> Field {
            Field {
                word: first_word + bit / 8,
                stored_at: (bit % 8) as u32,
                used_at: used_at as u32,
                mask: (((1 << width) - 1) << used_at) * 0x0101_0101,
            }
        }
        let Self { quads, low, high } = self;
        [field(0, quad * low, low, 0), field((quads * low).div_ceil(8), quad * high, high, low)]
    }
}

/// All that a multiplying kernel knows of a type. Types that agree on it share their kernel.
#[derive(Debug, Clone, Copy)]
pub(super) struct Arithmetic {
    /// The quads in a group.
    pub(super) quads: usize,
    /// Whether integer sums start from a correction for the layout's [`centre`](Layout::centre).
    pub(super) centred: bool,
    /// Whether groups have offsets.
    pub(super) offsets: bool,
    /// Whether levels take all of a byte.
    pub(super) wide: bool,
}

impl Arithmetic {
    /// Equality, as a constant function.
    pub(super) const fn is(self, other: Self) -> bool {
        let Self { quads, centred, offsets, wide } = other;
        self.quads == quads
            && self.centred == centred
            && self.offsets == offsets
            && self.wide == wide
    }

    /// The runs that a group's integer sum is cut into, so that none overflows its lanes.
    #[inline(always)]
    pub(super) const fn runs(self, products: Products) -> usize {
        if self.wide && matches!(products, Products::Halves) { self.quads / 2 } else { 1 }
    }

    /// The words of a group of an input: its quads, its scale, the sum of its bytes as an f32 if
    /// there are offsets, and the correction of each run if sums are centred.
    #[inline(always)]
    pub(super) const fn input_words(self, products: Products) -> usize {
        self.corrections_at() + if self.centred { self.runs(products) } else { 0 }
    }

    #[inline(always)]
    pub(super) const fn corrections_at(self) -> usize {
        self.quads + 1 + self.offsets as usize
    }

    /// The vectors of an unpacked group: its quads, its scales, and its offsets if there are any.
    #[inline(always)]
    pub(super) const fn unpacked_vectors(self) -> usize {
        self.quads + 1 + self.offsets as usize
    }
}

/// One quantised type as the kernels hold it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    pub(super) encoding: Encoding,
    pub(super) scheme: Scheme,
    pub(super) arithmetic: Arithmetic,
    /// The groups in a block.
    pub(super) groups: usize,
    pub(super) scales: Planes,
    pub(super) codes: Planes,
    /// The unpacked byte that stands for level 0. A table's levels are unpacked above 128.
    pub(super) zero: u8,
    /// The byte that integer sums count from. It is `zero`, unless the sums would then overflow
    /// 16 bits: then it is the middle code, and the group's offset makes up the difference.
    pub(super) centre: u8,
}

impl Layout {
    /// Kernels are generic over an index into this.
    pub(super) const ALL: [Self; TYPES] = {
        let mut all = [Self::new(Encoding::Q4_0).unwrap(); TYPES];
        let (mut seen, mut found) = (0, 0);
        while seen < Encoding::ALL.len() {
            if let Some(layout) = Self::new(Encoding::ALL[seen]) {
                all[found] = layout;
                found += 1;
            }
            seen += 1;
        }
        assert!(found == TYPES);
        all
    };

    const fn new(encoding: Encoding) -> Option<Self> {
        let Some(&scheme) = encoding.scheme() else { return None };
        let (zero, codes) = match scheme.levels {
            Levels::Above(zero) => (zero, 1 << scheme.bits),
            Levels::Table(_) => (128, 256),
        };
        // Half a lane sums half of a group's products, with inputs of up to 127.
        let largest_level = i16::MAX as usize / (127 * scheme.group / 2);
        let centre = if zero == 0 && codes - 1 > largest_level { (codes / 2) as u8 } else { zero };
        let wide = codes == 256;
        assert!(wide || centre as usize <= largest_level);
        assert!(centre == zero || scheme.offsets);

        let groups = scheme.len / scheme.group;
        let (quads, offsets) = (scheme.group / 4, scheme.offsets);
        Some(Self {
            encoding,
            scheme,
            arithmetic: Arithmetic { quads, centred: centre != 0, offsets, wide },
            groups,
            scales: Planes::new(groups * (1 + offsets as usize), scheme.scale_bits),
            codes: Planes::new(SLICE, scheme.bits),
            zero,
            centre,
        })
    }

    /// The place of a type in [`ALL`](Self::ALL), or `None` if it is not quantised.
    pub(super) fn index(encoding: Encoding) -> Option<usize> {
        Self::ALL.iter().position(|layout| layout.encoding == encoding)
    }

    /// Where the groups' scales start in a block of a panel, in words.
    #[inline(always)]
    pub(super) const fn scales_at(&self, lanes: usize) -> usize {
        (1 + self.scheme.offsets as usize) * lanes / 2
    }

    /// Where the codes start.
    #[inline(always)]
    pub(super) const fn codes_at(&self, lanes: usize) -> usize {
        self.scales_at(lanes) + self.scales.words() * lanes
    }

    /// The words in a block of a panel.
    #[inline(always)]
    pub(super) const fn block_words(&self, lanes: usize) -> usize {
        self.codes_at(lanes) + self.scheme.len / SLICE * self.codes.words() * lanes
    }

    /// What unpacking takes off every byte: 128 where a unit that wants them signed meets bytes
    /// that go past 127.
    #[inline(always)]
    pub(super) const fn lowered_by(&self, products: Products) -> u8 {
        if self.arithmetic.wide && matches!(products, Products::Signed) { 128 } else { 0 }
    }

    /// The unpacked byte of each code, where codes pick from a table.
    pub(super) const fn table(&self, products: Products) -> Option<[u8; 16]> {
        let Levels::Table(levels) = self.scheme.levels else { return None };
        let (mut table, mut code) = ([0; 16], 0);
        while code < table.len() {
            table[code] = (self.zero - self.lowered_by(products)).wrapping_add_signed(levels[code]);
            code += 1;
        }
        Some(table)
    }
}
