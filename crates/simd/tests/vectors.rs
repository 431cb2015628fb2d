//! `exp`, widening, transposing and the product, on every instruction set of this CPU.

use half::{bf16, f16};
use headspan_simd::{
    Factor, Isa, Real, Simd, Target, Update, Vector, Widen, dispatch, pair_columns, pair_product,
    pair_rows, product, product_width, transpose,
};

fn map<E: Widen>(target: Target, values: &[E], exp: bool) -> Vec<E::Real> {
    fn run<E: Widen, S: Simd>(simd: S, values: &[E], exp: bool) -> Vec<E::Real> {
        let lanes = <E::Real as Real>::Vector::<S>::LANES;
        let mut out = vec![E::Real::from_f64(f64::NAN); values.len()];
        for (from, to) in values.chunks(lanes).zip(out.chunks_mut(lanes)) {
            let wide = E::widen_padded(simd, from);
            if exp { wide.exp() } else { wide }.store_clipped(to);
        }
        out
    }
    dispatch!(target, |simd| run(simd, values, exp))
}

fn assert_exp_bound<R: Real + Into<f64>>(lowest: f64, epsilon: f64) {
    let inputs: Vec<_> =
        (0..100_003).map(|i| R::from_f64(lowest * (f64::from(i) / 100_002.0).powi(2))).collect();
    for target in Target::available() {
        for (&x, y) in inputs.iter().zip(map(target, &inputs, true)) {
            let error = (y.into() / x.into().exp() - 1.0).abs();
            assert!(error < 3.0 * epsilon, "{target:?}: exp({x:?}) is off by {error:e}");
        }
        let edges = [0.0, f64::NEG_INFINITY, -1e30, -800.0, f64::NAN].map(R::from_f64);
        let edges: Vec<f64> = map(target, &edges, true).into_iter().map(Into::into).collect();
        assert_eq!(edges[..4], [1.0, 0.0, 0.0, 0.0]);
        assert!(edges[4].is_nan());
    }
}

#[test]
fn exp_keeps_its_error_bound() {
    assert_exp_bound::<f32>(-87.3, f32::EPSILON.into());
    assert_exp_bound::<f64>(-708.3, f64::EPSILON);
}

#[test]
fn every_narrow_value_widens_exactly() {
    fn check<E: Widen<Real = f32> + Into<f32>>(values: &[E]) {
        for target in Target::available() {
            for (&narrow, wide) in values.iter().zip(map(target, values, false)) {
                let expected: f32 = narrow.into();
                assert!(wide.to_bits() == expected.to_bits() || wide.is_nan() && expected.is_nan());
            }
        }
    }
    check(&(0..=u16::MAX).map(f16::from_bits).collect::<Vec<_>>());
    check(&(0..=u16::MAX).map(bf16::from_bits).collect::<Vec<_>>());
    check(&(i8::MIN..i8::MAX).collect::<Vec<_>>());
}

fn counting<R: Real>(len: usize, modulus: usize) -> Vec<R> {
    (0..len).map(|i| R::from_f64((i % modulus) as f64)).collect()
}

fn check_matrices<R: Real>(target: Target) {
    let lanes = target.lanes::<R>();
    let (rows, columns) = (2 * lanes, 3 * lanes);
    let (from, mut to) = (counting::<R>(rows * columns, usize::MAX), vec![R::MIN; rows * columns]);
    transpose(target, &from, columns, &mut to);
    assert!((0..to.len()).all(|i| to[i] == from[i % rows * columns + i / rows]));

    for (rows, depth) in [(1, 1), (7, 5), (8, 0), (19, 33)] {
        for width in (lanes..=product_width::<R>(target)).step_by(lanes) {
            let (a, b) = (counting::<R>(rows * depth, 7), counting::<R>(depth * width, 11));
            let (old, factors) = (counting::<R>(rows * width, 5), counting::<R>(width, 3));
            let mut c = old.clone();
            let by_columns = Factor { values: &a, row_stride: 1, depth_stride: rows };
            product(target, by_columns, &b, &mut c, width, Update::Rescale(&factors));
            for (at, &actual) in c.iter().enumerate() {
                let (i, j) = (at / width, at % width);
                let terms = (0..depth).map(|k| a[k * rows + i] * b[k * width + j]);
                assert_eq!(actual, terms.fold(old[at] * factors[j], |sum, term| sum + term));
            }
        }
    }
}

#[test]
fn transposes_and_products_of_small_integers_are_exact() {
    for target in Target::available() {
        check_matrices::<f32>(target);
        check_matrices::<f64>(target);
    }
}

#[test]
fn pairs_hold_the_nearest_bf16_in_order() {
    // Every bf16, a tie above it, and a value either side of that tie. Subnormals may become zero.
    let values = (0..=u32::from(u16::MAX))
        .flat_map(|high| [0, 0x7fff, 0x8000, 0x8001].map(|low| f32::from_bits(high << 16 | low)));
    let values: Vec<_> = values.map(|x| if x.is_subnormal() { 0.0 } else { x }).collect();
    for target in Target::available() {
        let mut paired = values.clone();
        pair_columns(target, &mut paired);
        for (&value, &bits) in values.iter().zip(bytemuck::cast_slice::<_, u16>(&paired)) {
            let (actual, expected) = (bf16::from_bits(bits), bf16::from_f32(value));
            assert!(actual == expected || actual.is_nan() && value.is_nan(), "{target:?}: {value}");
        }
    }
}

#[test]
fn a_product_of_pairs_equals_that_of_small_integers() {
    for target in Target::available() {
        let (rows, depth, width) = (19, 32, product_width::<f32>(target));
        let (mut a, mut b) = (counting::<f32>(rows * depth, 7), counting(depth * width, 11));
        let [mut expected, mut actual] = [(); 2].map(|()| vec![f32::NAN; rows * width]);
        let whole = Factor { values: &a, row_stride: depth, depth_stride: 1 };
        product(target, whole, &b, &mut expected, width, Update::Replace);

        pair_columns(target, &mut a);
        pair_rows(target, &mut b, width);
        let pairs = Factor { values: &a, row_stride: depth / 2, depth_stride: 1 };
        pair_product(target, pairs, &b[..b.len() / 2], &mut actual, width, Update::Replace);
        assert_eq!(actual, expected, "{target:?}");
    }
}

#[test]
fn instruction_sets_go_by_name_and_a_missing_one_is_refused() {
    for isa in Isa::available() {
        assert_eq!(isa.to_string().parse(), Ok(isa));
    }
    let foreign = if cfg!(target_arch = "aarch64") { Isa::Avx2 } else { Isa::Neon };
    assert!(Target::new(foreign).unwrap_err().to_string().contains(&foreign.to_string()));
    assert_eq!(Isa::available().contains(&Isa::Neon), cfg!(target_arch = "aarch64"));
}
