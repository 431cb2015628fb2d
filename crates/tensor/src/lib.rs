#![doc = include_str!("../README.md")]

mod cpu;
mod device;
mod element;
mod error;
mod pages;
pub mod quantise;
mod shared;
mod team;
mod tensor;

pub use cpu::Cpu;
pub use device::{Block, Device, Slice};
pub use element::{DType, Element};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use ndarray;
pub use pages::Pages;
pub use shared::SharedSlice;
pub use tensor::{Tensor, TensorView, TensorViewMut};
