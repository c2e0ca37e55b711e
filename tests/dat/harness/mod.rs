//! Runs one test body on several links.

/// Makes the tests `NAME::LINK` from each function `NAME(&World)`.
macro_rules! on_links {
    ($links:tt: $($name:ident),+ $(,)?) => { $(on_links!(@one $name $links);)+ };
    (@one $name:ident [$($test:ident = $link:ident),+]) => {
        mod $name {
            $(#[test]
            fn $test() {
                let name = concat!(module_path!(), "::", stringify!($test));
                crate::harness::World::run(crate::harness::Link::$link, name, super::$name);
            })+
        }
    };
}

macro_rules! on_every_link {
    ($($name:ident),+ $(,)?) => { on_links!([shm = Shm, tcp4 = Tcp4, tcp6 = Tcp6, sim = Sim]: $($name),+); };
}

macro_rules! on_real_links {
    ($($name:ident),+ $(,)?) => { on_links!([shm = Shm, tcp4 = Tcp4, tcp6 = Tcp6]: $($name),+); };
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

pub use node::{Node, Side, pattern};
pub use process::{FarPeer, in_own_process};
pub use socket::Decoy;
pub use world::{Link, PATIENCE, World};
