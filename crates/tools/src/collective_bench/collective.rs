use std::fmt;

/// An operation that nccl-tests has a program for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the method of `Comm` with that name")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    SendReceive,
}

impl Collective {
    /// All of them.
    pub const ALL: [Self; 9] = [
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Broadcast,
        Self::Reduce,
        Self::Gather,
        Self::Scatter,
        Self::AllToAll,
        Self::SendReceive,
    ];

    /// Its name in nccl-tests, without `_perf`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllToAll => "alltoall",
            Self::SendReceive => "sendrecv",
        }
    }

    /// Whether one rank is its root.
    pub const fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    pub(super) const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    pub(super) const fn has_in_place_form(self) -> bool {
        !matches!(self, Self::AllToAll | Self::SendReceive)
    }

    const fn has_parts(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Broadcast | Self::Reduce | Self::SendReceive)
    }

    /// The buffers for a size of about `bytes`. A part is a multiple of 16 bytes.
    pub(super) fn shape(self, bytes: usize, element: usize, ranks: usize) -> Shape {
        if !self.has_parts() {
            return Shape { count: bytes / element, whole: bytes / element };
        }
        let count = bytes / ranks / 16 * 16 / element;
        Shape { count, whole: count * ranks }
    }

    /// The algorithm and bus bandwidths, in 10⁹ bytes a second, of a call on a whole of `bytes`.
    pub(super) fn bandwidths(self, bytes: usize, seconds: f64, ranks: usize) -> (f64, f64) {
        let remote = (ranks - 1) as f64 / ranks as f64;
        let factor = match self {
            Self::AllReduce => 2.0 * remote,
            _ if self.has_parts() => remote,
            _ => 1.0,
        };
        let algbw = if seconds > 0.0 { bytes as f64 / seconds / 1e9 } else { 0.0 };
        (algbw, algbw * factor)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The lengths of a call's buffers, in elements.
#[derive(Debug, Clone, Copy)]
pub(super) struct Shape {
    /// A part, or the whole where there are no parts.
    pub(super) count: usize,
    pub(super) whole: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formulas_reproduce_googles_all_gather_on_16_gpus() {
        for (requested, size, count, microseconds, printed) in [
            (128, 0, 0, 0.17, "0.00 0.00"),
            (256, 256, 4, 235.2, "0.00 0.00"),
            (1 << 20, 1_048_576, 16_384, 696.8, "1.50 1.41"),
            (512 << 20, 536_870_912, 8_388_608, 7101.7, "75.60 70.87"),
            (8 << 30, 8_589_934_592, 134_217_728, 42603.0, "201.63 189.03"),
        ] {
            let shape = Collective::AllGather.shape(requested, 4, 16);
            assert_eq!((shape.whole * 4, shape.count), (size, count));
            let (algbw, busbw) = Collective::AllGather.bandwidths(size, microseconds * 1e-6, 16);
            assert_eq!(format!("{algbw:.2} {busbw:.2}"), printed);
        }
    }

    #[test]
    fn each_collective_has_its_bus_factor() {
        let busbw =
            Collective::ALL.map(|collective| collective.bandwidths(4_000_000_000, 1.0, 4).1);
        assert_eq!(busbw, [6.0, 3.0, 3.0, 4.0, 4.0, 3.0, 3.0, 3.0, 4.0]);
    }
}
