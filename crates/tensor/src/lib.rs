//! What every Headspan crate shares: element types, the [`Device`] trait, and [`Cpu`] with its
//! thread team.
//!
//! ```
//! use headspan_tensor::{Cpu, Device};
//!
//! let cpu = Cpu::new(2)?;
//! let mut squares = cpu.zeros::<u32>(1000)?;
//! cpu.for_each_chunk(&mut squares, 100, |chunk, values| {
//!     for (value, index) in values.iter_mut().zip(100 * chunk as u32..) {
//!         *value = index * index;
//!     }
//! });
//! assert_eq!(squares[999], 998_001);
//! # Ok::<(), headspan_tensor::Error>(())
//! ```

mod cpu;
mod device;
mod element;
mod error;
mod pages;
pub mod quantise;
mod shared;
mod team;

pub use cpu::Cpu;
pub use device::{Block, Device, Slice};
pub use element::{DType, Element};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use pages::Pages;
pub use shared::SharedSlice;
