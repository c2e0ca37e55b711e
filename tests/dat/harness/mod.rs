//! Runs one test body on several links.

/// Makes the tests `NAME::LINK` from each function `NAME(&World)`.
///
/// `verbs` uses the manager that `HAWSER_CM` names, and `verbs_scm` and the like always use their own.
macro_rules! on_links {
    ($links:tt: $($name:ident),+ $(,)?) => { $(on_links!(@one $name $links);)+ };
    (@one $name:ident [$($test:ident),+]) => {
        mod $name {
            $(on_links!(@test $name $test);)+
        }
    };
    (@test $name:ident shm) => { on_links!(@define $name shm Shm); };
    (@test $name:ident tcp4) => { on_links!(@define $name tcp4 Tcp4); };
    (@test $name:ident tcp6) => { on_links!(@define $name tcp6 Tcp6); };
    (@test $name:ident sim) => { on_links!(@define $name sim Sim); };
    (@test $name:ident $verbs:ident) => {
        #[cfg(feature = "verbs")]
        on_links!(@define $name $verbs Verbs #[ignore = "needs an RDMA device: run scripts/test-verbs"]);
    };
    (@define $name:ident $test:ident $link:ident $(#[$attribute:meta])?) => {
        #[test]
        $(#[$attribute])?
        fn $test() {
            let name = concat!(module_path!(), "::", stringify!($test));
            crate::harness::World::run(crate::harness::Link::$link, name, super::$name);
        }
    };
}

macro_rules! on_every_link {
    ($($name:ident),+ $(,)?) => { on_links!([shm, tcp4, tcp6, sim, verbs]: $($name),+); };
}

macro_rules! on_real_links {
    ($($name:ident),+ $(,)?) => { on_links!([shm, tcp4, tcp6, verbs]: $($name),+); };
}

/// The real links whose connections are made over a socket.
macro_rules! on_socket_links {
    ($($name:ident),+ $(,)?) => { on_links!([shm, tcp4, tcp6, verbs_scm]: $($name),+); };
}

/// Asserts that a value matches a pattern, and shows it if not.
macro_rules! assert_is {
    ($value:expr, $($pattern:tt)+) => {
        match $value {
            $($pattern)+ => {}
            other => panic!("{other:?} is not {}", stringify!($($pattern)+)),
        }
    };
}

mod node;
mod process;
mod socket;
mod world;

pub use node::{Node, Side};
pub use process::{FarPeer, in_own_process};
pub use socket::Decoy;
pub use test_support::payload as pattern;
pub use world::{Link, PATIENCE, World};
