/// Implements every method of `Comm<$device>` but `split` for an enum of communicators, whose macro
/// `$inside` binds the one that it holds.
macro_rules! forward {
    ($device:ty, $inside:ident) => {
        forward!($device, $inside, <$device as headspan_tensor::Device>::Slice<T>);
    };
    ($device:ty, $inside:ident, $slice:ty) => {
        forward! {
            @methods $inside
            fn rank() -> usize;
            fn size() -> usize;
            fn local_rank() -> usize;
            fn local_size() -> usize;
            fn bytes_sent() -> u64;
            fn wait() -> Result<()>;
            fn barrier() -> Result<()>;
            fn broadcast<T>(data: &mut $slice, root: usize) -> Result<()>;
            fn all_gather<T>(
                input: Option<&$slice>, output: &mut $slice, counts: Counts<'_>
            ) -> Result<()>;
            fn gather<T>(
                input: Option<&$slice>, output: &mut $slice, counts: Counts<'_>, root: usize
            ) -> Result<()>;
            fn scatter<T>(
                input: Option<&$slice>, output: &mut $slice, counts: Counts<'_>, root: usize
            ) -> Result<()>;
            fn reduce<T>(
                input: Option<&$slice>, output: &mut $slice, op: Op, root: usize
            ) -> Result<()>;
            fn all_reduce<T>(input: Option<&$slice>, output: &mut $slice, op: Op) -> Result<()>;
            fn reduce_scatter<T>(
                input: Option<&$slice>, output: &mut $slice, counts: Counts<'_>, op: Op
            ) -> Result<()>;
            fn all_to_all<T>(
                input: &$slice, from: Counts<'_>, output: &mut $slice, to: Counts<'_>
            ) -> Result<()>;
            fn send_receive<T>(
                send: &$slice, to: usize, receive: &mut $slice, from: usize
            ) -> Result<()>;
            fn overlap<T, R>(
                transfers: &mut [Transfer<'_, $device, T>], work: impl FnOnce(&dyn Fn()) -> R
            ) -> Result<R>;
        }
    };
    (@methods $inside:ident
        $(fn $method:ident$(<$T:ident $(, $R:ident)?>)?($($name:ident: $type:ty),*) -> $result:ty;)*
    ) => {$(
        fn $method$(<$T: Element $(, $R)?>)?(&self, $($name: $type),*) -> $result {
            $inside!(self, comm => comm.$method$(::<$T $(, $R)?>)?($($name),*))
        }
    )*};
}

pub(crate) use forward;
