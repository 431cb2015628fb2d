//! CUDA C++ source, and its way to machine code.

mod cache;
mod nvrtc;

use std::fmt::Display;

use headspan_tensor::Result;
pub use nvrtc::version as nvrtc_version;

use crate::Capability;

/// The source of some kernels, with the macros that choose a variant of them.
///
/// NVRTC has no toolkit headers, so a source includes only what
/// [`with_header`](Self::with_header) gives it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    source: File,
    headers: Vec<File>,
    defines: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct File {
    name: &'static str,
    text: &'static str,
}

/// What NVRTC made of a [`Program`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Compiled {
    /// Machine code, or PTX for a card that is newer than NVRTC.
    pub image: Vec<u8>,
    /// Warnings, and the assembler's report of each kernel's registers and spills.
    pub log: String,
}

impl Program {
    /// A program whose messages call it `name`.
    pub const fn new(name: &'static str, text: &'static str) -> Self {
        Self { source: File { name, text }, headers: Vec::new(), defines: Vec::new() }
    }

    /// Lets the source say `#include "name"`.
    #[must_use]
    pub fn with_header(mut self, name: &'static str, text: &'static str) -> Self {
        self.headers.push(File { name, text });
        self
    }

    /// Defines a macro.
    #[must_use]
    pub fn with_define(mut self, name: &str, value: impl Display) -> Self {
        self.defines.push(format!("-D{name}={value}"));
        self
    }

    /// Compiles for a generation of GPUs, without the cache. It needs NVRTC, but no GPU or driver.
    pub fn compile(&self, capability: Capability) -> Result<Compiled> {
        let _span = tracing::debug_span!("nvrtc", program = self.source.name).entered();
        nvrtc::compile(self, capability)
    }

    /// The image from the cache on disk, where it is put if it is missing or damaged.
    pub(crate) fn cached(&self, capability: Capability) -> Result<Vec<u8>> {
        let compile = || Ok(self.compile(capability)?.image);
        let Some(folder) = cache::folder() else { return compile() };
        let recipe = format!("{:?}", (nvrtc::version()?, nvrtc::options(self, capability)?, self));
        cache::get_or_insert(&folder, &recipe, compile)
    }
}
