/// Implements [`ByteUnit`](crate::bytes::ByteUnit) from an expression for each operation.
///
/// Every block is safe for one reason: the token exists, so the CPU has the instructions.
macro_rules! byte_unit {
    (
        $token:ident on $simd:ident: [$words:ty; $lanes:literal], $products:ident,
        load: |$from:ident| $load:expr,
        store: |$stored:ident, $to:ident| $store:expr,
        repeat: |$word:ident| $repeat:expr,
        and: $and:expr, xor: $xor:expr, add: $add:expr,
        shifts: |$shifted:ident, $bits:ident| [$left:expr, $right:expr $(,)?],
        look_up: |$table:ident, $indices:ident| $look_up:expr,
        dot: |$sums:ident, $codes:ident, $inputs:ident| $dot:expr,
        to_floats: |$integers:ident| $floats:expr,
        $(widen: |$halves:ident| $widen:expr,)?
    ) => {
        impl crate::bytes::ByteUnit for $token {
            type Simd = $simd;
            type Words = $words;
            const PRODUCTS: crate::bytes::Products = crate::bytes::Products::$products;

            #[inline(always)]
            fn base(self) -> $simd {
                $simd(())
            }

            #[inline(always)]
            fn load(self, from: &[u32]) -> $words {
                let $from = from[..$lanes].as_ptr();
                // SAFETY: the token proves the instructions, and the slice is cut to one vector.
                unsafe { $load }
            }

            #[inline(always)]
            fn store(self, $stored: $words, to: &mut [u32]) {
                let $to = to[..$lanes].as_mut_ptr();
                // SAFETY: the token proves the instructions, and the slice is cut to one vector.
                unsafe { $store }
            }

            byte_unit!(@method repeat($word: u32) -> $words = $repeat);
            byte_unit!(@method and(a: $words, b: $words) -> $words = $and(a, b));
            byte_unit!(@method xor(a: $words, b: $words) -> $words = $xor(a, b));
            byte_unit!(@method add(a: $words, b: $words) -> $words = $add(a, b));
            byte_unit!(@method shift_left($shifted: $words, $bits: u32) -> $words = $left);
            byte_unit!(@method shift_right($shifted: $words, $bits: u32) -> $words = $right);
            byte_unit!(@method look_up($table: &[u8; 16], $indices: $words) -> $words = $look_up);
            byte_unit!(@method dot($sums: $words, $codes: $words, $inputs: $words) -> $words = $dot);
            byte_unit!(@method to_floats($integers: $words) -> <$simd as crate::Simd>::F32 = $floats);
            $(byte_unit!(@method widen($halves: $words) -> $words = $widen);)?
        }
    };
    (@method $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr) => {
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: the token proves the instructions.
            unsafe { $body }
        }
    };
}
