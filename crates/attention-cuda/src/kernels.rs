//! The variants of the kernels in `kernels/`, each compiled when it is first needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use headspan_cuda::{Cuda, Kernel, Program};
use headspan_tensor::{DType, Result};

macro_rules! file {
    ($name:literal) => {
        ($name, include_str!(concat!("../kernels/", $name)))
    };
}

const HEADERS: [(&str, &str); 5] = [
    file!("common.cuh"),
    file!("flash.cuh"),
    file!("ptx.cuh"),
    file!("ptx_sm90.cuh"),
    file!("splits.cuh"),
];

/// The type and width that a fast kernel is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tile {
    pub(crate) element: DType,
    pub(crate) width: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Variant {
    Plain { query: DType, key: DType },
    Flash(Tile),
    Hopper(Tile),
    Decode { tile: Tile, query: DType },
    MergeSplits { width: usize },
    Merge(DType),
    PackQueries { to: DType },
    Append { to: DType },
    Export { from: DType, to: DType },
}

impl Variant {
    /// The program, and the kernel's name in it.
    fn source(self) -> (Program, &'static str) {
        let new = |(name, text)| {
            let with = |program: Program, (name, text)| program.with_header(name, text);
            HEADERS.into_iter().fold(Program::new(name, text), with)
        };
        let fast = |file, Tile { element, width }| {
            new(file).with_define("ELEMENT", element).with_define("HEAD_DIM", width)
        };
        let convert =
            |from, to| new(file!("convert.cu")).with_define("FROM", from).with_define("TO", to);
        match self {
            Self::Plain { query, key } => {
                let real = if key == DType::F64 { key } else { DType::F32 };
                let program =
                    new(file!("plain.cu")).with_define("QUERY", query).with_define("KEY", key);
                (program.with_define("REAL", real), "plain")
            }
            Self::Flash(tile) => (fast(file!("prefill_sm80.cu"), tile), "prefill_sm80"),
            Self::Hopper(tile) => (fast(file!("prefill_sm90.cu"), tile), "prefill_sm90"),
            Self::Decode { tile, query } => {
                (fast(file!("decode.cu"), tile).with_define("QUERY", query), "decode")
            }
            Self::MergeSplits { width } => {
                (new(file!("merge_splits.cu")).with_define("HEAD_DIM", width), "merge_splits")
            }
            Self::Merge(real) => (new(file!("merge.cu")).with_define("REAL", real), "merge"),
            Self::PackQueries { to } => (convert(DType::F32, to), "pack_queries"),
            Self::Append { to } => (convert(DType::F32, to), "append"),
            Self::Export { from, to } => (convert(from, to), "export_keys"),
        }
    }

    /// As the comment on each kernel states them.
    const fn shared_bytes(self) -> usize {
        match self {
            Self::Flash(tile) => (128 + 2 * 64) * 2 * tile.width,
            Self::Hopper(tile) => 5 * (128 * 2 * tile.width + 16),
            _ => 0,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Kernels(HashMap<Variant, Kernel>);

impl Kernels {
    pub(crate) fn get(&mut self, device: &Cuda, variant: Variant) -> Result<&Kernel> {
        Ok(match self.0.entry(variant) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (program, name) = variant.source();
                let kernel = device.kernel(&program, name)?;
                entry.insert(kernel.with_shared_bytes(variant.shared_bytes() as u32)?)
            }
        })
    }
}

#[cfg(test)]
mod needs_nvrtc {
    use headspan_cuda::Capability;
    use headspan_tensor::DType::{Bf16, F16, F32, F64};

    use super::{Tile, Variant};

    const FLOATS: [headspan_tensor::DType; 3] = [F32, F16, Bf16];

    fn tiles() -> impl Iterator<Item = Tile> {
        [F16, Bf16].into_iter().flat_map(|element| [64, 128].map(|width| Tile { element, width }))
    }

    /// Fails on a warning, on a spill, and on the assembler's notes that it serialised `wgmma`
    /// (C7510 to C7515) or ignored `setmaxnreg` (C7508).
    fn assert_clean(variant: Variant, capability: Capability) {
        let (program, name) = variant.source();
        let log = program.compile(capability).unwrap_or_else(|error| panic!("{error}")).log;
        let context = format!("{variant:?} at {capability}:\n{log}");
        assert!(log.contains(&format!("entry function '{name}'")), "{context}");
        assert!(!log.contains("warning") && !log.contains("C75"), "{context}");
        // With any other number, `setmaxnreg` would wait for ever for registers that are not there.
        let is_hopper = matches!(variant, Variant::Hopper(_));
        assert!(!is_hopper || log.contains("Used 168 registers"), "{context}");
        let mut frames = log.lines().filter(|line| line.contains("spill")).peekable();
        assert!(frames.peek().is_some(), "{context}");
        let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
        assert!(frames.all(|line| line.ends_with(clean)), "{context}");
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_hopper_kernel_neither_spills_nor_serialises() {
        tiles().for_each(|tile| assert_clean(Variant::Hopper(tile), Capability::HOPPER));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_other_fast_kernels_do_not_spill() {
        for capability in [Capability::AMPERE, Capability::HOPPER] {
            for tile in tiles() {
                assert_clean(Variant::Flash(tile), capability);
                assert_clean(Variant::Decode { tile, query: tile.element }, capability);
                assert_clean(Variant::Decode { tile, query: F32 }, capability);
            }
            for width in [64, 128] {
                assert_clean(Variant::MergeSplits { width }, capability);
            }
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_general_kernels_compile_for_every_generation() {
        let mut variants =
            vec![Variant::Plain { query: F64, key: F64 }, Variant::Merge(F32), Variant::Merge(F64)];
        for (from, to) in FLOATS.into_iter().flat_map(|from| FLOATS.map(|to| (from, to))) {
            // `append` and `pack_queries` are in the programs that export from f32.
            variants
                .extend([Variant::Plain { query: from, key: to }, Variant::Export { from, to }]);
        }
        for capability in [Capability::TURING, Capability::AMPERE, Capability::HOPPER] {
            variants.iter().for_each(|&variant| assert_clean(variant, capability));
        }
    }
}
