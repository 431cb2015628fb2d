//! Tensors against `ndarray`, which has the same views.

use headspan_tensor::ndarray::{Array, Array3, ArrayD, Axis, IxDyn, array, s};
use headspan_tensor::{Cpu, Tensor, TensorView, TensorViewMut};

fn numbered() -> Array3<u32> {
    Array::from_iter(0..24).into_shape_with_order((2, 3, 4)).unwrap()
}

#[test]
fn every_permutation_and_slice_reads_what_ndarray_reads() {
    let (cpu, array) = (Cpu::default(), numbered().into_dyn());
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        for (axis, range) in (0..3).flat_map(|axis| [0..2, 1..2, 0..1, 2..2].map(|r| (axis, r))) {
            let mut expected = array.view().permuted_axes(IxDyn(&order));
            expected.slice_axis_inplace(Axis(axis), range.clone().into());
            let tensor = Tensor::from(array.clone()).permute(&order).unwrap();
            let tensor = tensor.slice(axis, range).unwrap();

            assert_eq!(tensor.as_array(), expected);
            assert_eq!(tensor.to_array(&cpu).unwrap(), expected);
            assert_eq!(tensor.is_contiguous(), expected.is_standard_layout());
            let dense = tensor.to_contiguous(&cpu).unwrap();
            assert!(dense.storage().iter().eq(&expected));
            assert_eq!(tensor.into_array(), expected);
        }
    }
}

#[test]
fn the_cpu_shares_memory_with_ndarray_both_ways() {
    let mut array = numbered().permuted_axes([2, 0, 1]);
    let start = array.as_ptr();
    let view = TensorView::try_from(array.view()).unwrap();
    assert_eq!((view.as_array().as_ptr(), view.strides()), (start, &[1, 12, 4][..]));

    let mut part = TensorViewMut::try_from(array.view_mut()).unwrap().slice(0, 3..4).unwrap();
    part.as_array_mut().unwrap().fill(0);
    assert_eq!(array.slice(s![2.., 1, 2]), array![22, 0]);
    assert_eq!(Tensor::from(array).into_array().as_ptr(), start);
}

#[test]
fn broadcast_sliced_reversed_and_scalar_arrays_keep_their_values() {
    let (cpu, row) = (Cpu::default(), array![1_u32, 2, 3]);
    let rows = row.broadcast((2, 3)).unwrap();
    let tensor = TensorView::try_from(rows).unwrap();
    assert_eq!(
        (tensor.storage().len(), tensor.to_array(&cpu).unwrap()),
        (3, rows.into_dyn().to_owned())
    );
    assert_eq!(tensor.to_contiguous(&cpu).unwrap().storage(), [1, 2, 3, 1, 2, 3]);

    for part in [s![1.., ..;2, 1..], s![.., ..;-1, ..]] {
        let array = numbered().slice_move(part);
        assert!(TensorView::try_from(array.view()).unwrap_err().to_string().contains("gaps"));
        assert_eq!(Tensor::from_array(&cpu, &array).unwrap().as_array(), array.view().into_dyn());
        assert_eq!(Tensor::from(array.clone()).as_array(), array.into_dyn());
    }
    let scalar = ArrayD::from_elem(IxDyn(&[]), 7_u32);
    assert_eq!(Tensor::from(scalar.clone()).to_contiguous(&cpu).unwrap().into_array(), scalar);
}

#[test]
fn wrong_shapes_are_refused_with_their_values() {
    let tensor = || Tensor::from(numbered());
    let strided = |strides| Tensor::<Cpu, u32>::with_strides(vec![0; 6], &[2, 3], strides);
    for (outcome, words) in [
        (tensor().permute(&[0, 1, 1]), "[0, 1, 1] does not name each of 3 axes"),
        (tensor().slice(1, 2..4), "[2, 3, 4] has no range 2..4 on axis 1"),
        (tensor().slice(3, 0..0), "on axis 3"),
        (tensor().reshape(&[5, 5]), "[2, 3, 4] cannot become [5, 5]"),
        (tensor().permute(&[1, 0, 2]).unwrap().reshape(&[24]), "not contiguous"),
        (Tensor::zeros(&Cpu::default(), &[usize::MAX, 0, 2]), "too many elements"),
        (strided(&[4, 1]), "holds 6 elements, but 7 are needed"),
        (strided(&[usize::MAX, 1]), "holds 6 elements"),
        (strided(&[1]), "does not go with the strides [1]"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert!(strided(&[0, 1]).unwrap().as_array_mut().is_err());
    assert_eq!(tensor().reshape(&[6, 4]).unwrap().as_array()[[5, 1]], 21);
}
