//! The one cuBLAS product that a linear layer needs.

use std::ffi::c_int;
use std::ptr::{self, null_mut};
use std::sync::OnceLock;

use cudarc::cublas::sys::{
    self, cublasOperation_t as Transpose, cublasStatus_t, cudaDataType,
    libraryPropertyType as Property,
};
use headspan_tensor::{DType, Device, Element, Error, Result, Slice};

use crate::driver::recent_enough;
use crate::replay::between_recordings;
use crate::{Cuda, CudaBuffer, CudaSlice};

/// What NVIDIA recommends for Hopper. With a workspace of our own, a product allocates nothing, so
/// a graph can record it.
const WORKSPACE_BYTES: usize = 32 << 20;

/// A cuBLAS handle on a device's stream.
#[derive(Debug)]
pub(super) struct Blas {
    handle: sys::cublasHandle_t,
    workspace: CudaBuffer<u8>,
    device: Cuda,
}

fn check(doing: &str, status: cublasStatus_t) -> Result<()> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        _ => Err(Error::Failed {
            system: "cuBLAS",
            doing: doing.into(),
            reason: format!("{status:?}"),
        }),
    }
}

/// The major and minor version of cuBLAS, or why it cannot be used. It needs no GPU.
pub fn cublas_version() -> Result<(i32, i32)> {
    static VERSION: OnceLock<Result<(i32, i32)>> = OnceLock::new();
    VERSION.get_or_init(load).clone()
}

/// `cudarc` panics on a missing library, so this comes before any other call.
fn load() -> Result<(i32, i32)> {
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        let reason = "a model on CUDA needs cuBLAS, and libcublas.so was not found: install CUDA 12 \
                      or later, or PyPI's nvidia-cublas, and put its folder in LD_LIBRARY_PATH";
        return Err(Error::Unavailable { reason: reason.into() });
    }
    let property = |which| {
        let mut value = 0;
        // SAFETY: the library is there, and the call writes one integer.
        check("tell its version", unsafe { sys::cublasGetProperty(which, &mut value) })
            .map(|()| value)
    };
    recent_enough(
        "cuBLAS",
        (property(Property::MAJOR_VERSION)?, property(Property::MINOR_VERSION)?),
    )
}

fn pointer<T, U>(slice: &CudaSlice<T>) -> *mut U {
    ptr::without_provenance_mut(slice.address() as usize)
}

impl Blas {
    pub(super) fn new(device: &Cuda) -> Result<Self> {
        cublas_version()?;
        let (workspace, stream) = (device.zeros(WORKSPACE_BYTES)?, device.bind()?);
        let mut handle = null_mut();
        // SAFETY: the library is there, and the GPU is the thread's current one.
        check("start", unsafe { sys::cublasCreate_v2(&mut handle) })?;
        let blas = Self { handle, workspace, device: device.clone() };
        // SAFETY: the stream and the workspace live as long as the handle. Setting the stream
        // resets the workspace, so it comes first.
        unsafe {
            check("take a stream", sys::cublasSetStream_v2(handle, stream.cast()))?;
            let status =
                sys::cublasSetWorkspace_v2(handle, pointer(&blas.workspace), WORKSPACE_BYTES);
            check("take a workspace", status)?;
        }
        Ok(blas)
    }

    /// Multiplies `input`, `[tokens, columns]`, by each row of `weight`, `[rows, columns]`, with f32
    /// sums. The tokens' results lie `stride` apart in `out`. `T` is bf16 or f32, and none is empty.
    pub(super) fn multiply<T: Element, W>(
        &self,
        (weight, rows): (&CudaSlice<W>, usize),
        (input, columns): (&CudaSlice<T>, usize),
        (out, stride): (&mut CudaSlice<f32>, usize),
    ) -> Result<()> {
        let tokens = input.len() / columns;
        let bytes = weight.len() * size_of::<W>();
        Error::check_len("a product's weights", bytes, rows * columns * size_of::<T>())?;
        Error::check_room("a product's output", out.len(), (tokens - 1) * stride + rows)?;
        let [Ok(m), Ok(n), Ok(k), Ok(stride)] =
            [rows, tokens, columns, stride].map(c_int::try_from)
        else {
            return Err(Error::Unsupported { reason: "a product is too large for cuBLAS".into() });
        };
        let f32_type = cudaDataType::CUDA_R_32F;
        let dtype = if T::DTYPE == DType::Bf16 { cudaDataType::CUDA_R_16BF } else { f32_type };
        let (one, zero) = (1.0_f32, 0.0_f32);
        self.device.bind()?;
        // cuBLAS is column-major, so it sees every matrix transposed, and computes
        // outᵀ (m × n) = weight (m × k) · inputᵀ (k × n). This compute type never uses TF32.
        // SAFETY: the lengths are checked, and the scalars are read before the call returns.
        check("multiply", unsafe {
            sys::cublasGemmEx(
                self.handle,
                Transpose::CUBLAS_OP_T,
                Transpose::CUBLAS_OP_N,
                m,
                n,
                k,
                ptr::from_ref(&one).cast(),
                pointer(weight),
                dtype,
                k,
                pointer(input),
                dtype,
                k,
                ptr::from_ref(&zero).cast(),
                pointer(out),
                f32_type,
                stride,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if self.device.bind().is_ok() {
            between_recordings(|| {
                // SAFETY: this is the only handle, and the call waits for all work on the GPU.
                unsafe { sys::cublasDestroy_v2(self.handle) };
            });
        }
    }
}
