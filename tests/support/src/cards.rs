//! The bench of cards, which makes Soft-RoCE answer as another card does. `docs/internals/cards.md` describes it.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_void};
use std::mem;
use std::path::Path;

use crate::in_own_process_with;

/// The profiles of the cards that have RC queue pairs.
pub const WITH_RC: [&str; 6] = ["mlx5", "vf", "irdma", "bnxt_re", "hns", "hfi1"];
/// The one among them that cannot tell which writes have landed, so that puts to it stay requests.
pub const GRANTS_ONLY_READS: &str = "irdma";
/// The profile of a card that has none.
pub const WITHOUT_RC: &str = "efa";

/// The variables that give a process this card: a profile, and then any traits to change, as in `mlx5,max_cqe=256`.
pub fn environment(card: &str) -> [(&'static str, &str); 2] {
    let library = env!("CARDS_LIBRARY");
    assert!(Path::new(library).exists(), "the bench of cards was not built: it needs libibverbs-dev");
    [("LD_PRELOAD", library), ("TEST_CARD", card)]
}

/// Runs `body` once for each card, in a process of its own.
pub fn on_each(cards: &[&str], body: impl Fn()) {
    if crate::is_own_process() {
        return body();
    }
    for card in cards {
        println!("on {card}");
        in_own_process_with(&environment(card), &body);
    }
}

/// One of this process's counts, which `tests/support/cards/card.h` lists.
pub fn count(name: &str) -> usize {
    // SAFETY: `card.h` declares the function so.
    let count: extern "C" fn(*const c_char) -> c_long = unsafe { mem::transmute(function(c"card_count")) };
    count(CString::new(name).unwrap().as_ptr()) as usize
}

/// By how much `body` raises each of these counts.
pub fn counted<const N: usize>(names: [&str; N], body: impl FnOnce()) -> [usize; N] {
    let before = names.map(count);
    body();
    std::array::from_fn(|index| count(names[index]) - before[index])
}

/// Changes traits of this process's card from now on, as in `lid_offset=8`.
pub fn set(traits: &str) {
    // SAFETY: `card.h` declares the function so.
    let set: extern "C" fn(*const c_char) = unsafe { mem::transmute(function(c"card_set")) };
    set(CString::new(traits).unwrap().as_ptr());
}

/// Raises an `ibv_event_type` for the port of every device that this process has open.
pub fn raise(port_event: c_int) {
    // SAFETY: `card.h` declares the function so, and a C enum is passed as an `int`.
    let raise: extern "C" fn(c_int) = unsafe { mem::transmute(function(c"card_raise")) };
    raise(port_event);
}

fn function(name: &CStr) -> *mut c_void {
    // SAFETY: the name ends in a zero.
    let function = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!function.is_null(), "the bench of cards is not preloaded");
    function
}
