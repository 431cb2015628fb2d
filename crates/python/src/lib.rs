//! `headspan._native`: attention on NumPy arrays that the Python package has put in order.
#![cfg(feature = "wheel")]

mod arrays;
mod kernels;

use headspan_attention_cpu::{Error, Mask, Options, Storage, Stored, bf16, f16};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::arrays::{Carried, LentMask, holds, read, writable, write};

type Array<'py> = Bound<'py, PyUntypedArray>;

/// The fields of `headspan._arrays.Settings`, which explains them.
#[derive(FromPyObject)]
struct Settings {
    before: Option<usize>,
    after: Option<usize>,
    top_left: bool,
    key_lengths: Option<Vec<usize>>,
    alibi_slopes: Option<Vec<f64>>,
    scale: Option<f64>,
    softcap: Option<f64>,
    threads: Option<usize>,
}

impl Settings {
    fn options(&self) -> Options {
        let mut mask = match (self.before, self.after) {
            (None, None) => Mask::none(),
            (before, after) => {
                Mask::around(before.unwrap_or(usize::MAX), after.unwrap_or(usize::MAX))
            }
        };
        mask.top_left = self.top_left;
        mask.key_lengths = self.key_lengths.as_deref().map(Into::into);
        mask.alibi = self.alibi_slopes.as_deref().map(Into::into);
        let mut options = Options::new(mask);
        (options.scale, options.softcap) = (self.scale, self.softcap);
        options
    }
}

struct Call<'a, 'py> {
    inputs: [&'a Array<'py>; 3],
    mask: Option<&'a Array<'py>>,
    out: &'a Array<'py>,
    settings: Settings,
}

impl Call<'_, '_> {
    fn run<T: Stored + Carried>(self) -> PyResult<()> {
        if holds::<T>(self.out) { self.run_into::<T, T>() } else { self.run_into::<T, f32>() }
    }

    fn run_into<T: Stored + Carried, O: Storage + Carried>(self) -> PyResult<()> {
        let [q, k, v] = self.inputs;
        let lent = [read::<T>(q)?, read::<T>(k)?, read::<T>(v)?];
        let (mask, mut lent_out) =
            (self.mask.map(LentMask::new).transpose()?, write::<O>(self.out)?);
        let [q, k, v] = lent.each_ref().map(|array| T::view(array.as_array()));
        let (mask, mut out) = (mask.as_ref().map(LentMask::view), writable::<O>(&mut lent_out));

        let threads = kernels::threads_worth_waking(self.settings.threads, q.shape(), v.shape());
        let options = self.settings.options();
        let compute = || {
            kernels::with(threads, |kernel| kernel.compute_into(q, k, v, mask, &options, &mut out))
        };
        self.out.py().detach(compute).map_err(|error| match error {
            Error::Device(headspan_tensor::Error::OutOfMemory { .. }) => {
                PyMemoryError::new_err(error.to_string())
            }
            _ => PyValueError::new_err(error.to_string()),
        })
    }
}

/// Writes attention to `out`, with the interpreter's lock released.
#[pyfunction]
#[pyo3(signature = (q, k, v, mask, out, settings, /))]
fn attend<'py>(
    q: &Array<'py>,
    k: &Array<'py>,
    v: &Array<'py>,
    mask: Option<&Array<'py>>,
    out: &Array<'py>,
    settings: Settings,
) -> PyResult<()> {
    let call = Call { inputs: [q, k, v], mask, out, settings };
    if holds::<f32>(q) {
        call.run::<f32>()
    } else if holds::<bf16>(q) {
        call.run::<bf16>()
    } else if holds::<f16>(q) {
        call.run::<f16>()
    } else if holds::<f64>(q) {
        call.run::<f64>()
    } else {
        Err(PyTypeError::new_err(format!("q cannot be {}", q.dtype())))
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(attend, module)?)
}
