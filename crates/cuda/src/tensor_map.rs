use std::ptr;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;
use headspan_tensor::Result;

use crate::Cuda;
use crate::driver::check;

/// What Hopper's TMA knows about a tensor: a `CUtensorMap`, which a kernel takes by value.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

impl Cuda {
    /// Describes a tensor of 16-bit elements at `address`, which is loaded a `tile` at a time under
    /// the 128-byte swizzle. What lies past its `extents` arrives as zeros.
    ///
    /// Dimensions are listed from the innermost, which is dense and so has no entry in `byte_strides`.
    pub fn tensor_map(
        &self,
        address: u64,
        extents: [u64; 3],
        byte_strides: [u64; 2],
        tile: [u32; 3],
    ) -> Result<TensorMap> {
        const { assert!(size_of::<TensorMap>() == size_of::<sys::CUtensorMap>()) };
        let (mut map, element_strides) = (TensorMap::zeroed(), [1; 3]);
        self.bind()?;
        // SAFETY: the arrays have the lengths that rank 3 asks for, and the tensor is not read.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                ptr::without_provenance_mut(address as usize),
                extents.as_ptr(),
                byte_strides.as_ptr(),
                tile.as_ptr(),
                element_strides.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        check("describe a tensor to TMA", status).map(|()| map)
    }
}
