//! Tables of operations. libfabric calls most slots without a check, so none may be null.

use super::error::Code;
use super::sys::FI_ENOSYS;

/// A slot that can answer `-FI_ENOSYS`.
pub trait Slot {
    const UNSUPPORTED: Self;
}

macro_rules! slots {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest,)* R: Code> Slot for Option<unsafe extern "C" fn($first $(, $rest)*) -> R> {
            const UNSUPPORTED: Self = {
                extern "C" fn refuse<$first, $($rest,)* R: Code>(_: $first $(, _: $rest)*) -> R {
                    R::new(-(FI_ENOSYS as isize))
                }
                Some(refuse)
            };
        }
        slots!($($rest)*);
    };
}

slots!(A B C D E F G H I J K L M N O P);

/// A table of type `$table`, with the given functions and the slots listed as unsupported.
///
/// Slots that newer headers add stay null; libfabric checks for those.
macro_rules! table {
    ($table:ident { $($slot:ident: $function:expr),* $(,)? } $(unsupported { $($unsupported:ident),* $(,)? })?) => {{
        // SAFETY: a table holds a size and optional function pointers, for which zero is valid.
        let mut table: $table = unsafe { std::mem::zeroed() };
        table.size = size_of::<$table>();
        $(table.$slot = Some($function);)*
        $($(table.$unsupported = $crate::fabric::table::Slot::UNSUPPORTED;)*)?
        table
    }};
}

pub(super) use table;

/// A table as descriptors hold it. libfabric omits the `const`, but never writes.
pub const fn pointer<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}
