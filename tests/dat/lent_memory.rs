//! Regions of the caller's own memory.

use dapl_core::ConnectionEvent::Broken;
use dapl_core::DtoError::LocalProtection;
use dapl_core::Error::ReadOnly;
use dapl_core::Operation::{Read, Receive};
use dapl_core::{Lmr, Rights};

use crate::harness::World;

on_links!([shm, tcp4, verbs_scm]: constant_memory_is_a_source_and_no_more, a_receive_on_a_dropped_region_touches_nothing);
on_links!([sim]: dropping_a_region_in_mid_transfer_breaks_the_connection);

fn constant_memory_is_a_source_and_no_more(world: &World) {
    static TEXT: [u8; 8] = *b"constant";
    let (a, b) = world.pair();
    let rights = Rights { read: true, write: false };
    // SAFETY: it lasts for ever, and nothing may write it.
    let source = unsafe { Lmr::register(&b.pz, TEXT.as_ptr().cast_mut(), 8, rights, false) }.unwrap();
    assert_is!(b.ep.post_receive(&[source.segment(..)], 0), Err(ReadOnly));
    assert_is!(source.write(0, b"x"), Err(ReadOnly));
    let copy = a.blank(8);
    a.ep.post_read(&[copy.segment(..)], source.remote(), 1).unwrap();
    a.completes(Read, 1, Ok(8));
    assert_eq!(copy.segment(..).to_vec().unwrap(), TEXT);
}

fn a_receive_on_a_dropped_region_touches_nothing(world: &World) {
    let (a, b) = world.pair();
    let mut memory = [0u8; 8];
    // SAFETY: the memory outlives the region, and is not looked at before that is dropped.
    let region = unsafe { Lmr::register(&b.pz, memory.as_mut_ptr(), 8, Rights::default(), true) }.unwrap();
    b.ep.post_receive(&[region.segment(..4)], 1).unwrap();
    b.ep.post_receive(&[region.segment(4..)], 2).unwrap();
    a.send(b"kept", 0);
    b.completes(Receive, 1, Ok(4));
    drop(region);
    a.send(b"lost", 0);
    b.completes(Receive, 2, Err(LocalProtection));
    assert_eq!(&memory, b"kept\0\0\0\0");
}

fn dropping_a_region_in_mid_transfer_breaks_the_connection(world: &World) {
    let (a, b) = world.pair();
    let (source, mut memory) = (b.region(b"late"), [0u8; 4]);
    // SAFETY: the memory outlives the region, and is next read after that is dropped.
    let region = unsafe { Lmr::register(&a.pz, memory.as_mut_ptr(), 4, Rights::default(), true) }.unwrap();
    a.ep.post_read(&[region.segment(..)], source.remote(), 1).unwrap();
    drop(region);
    assert!(a.completion().result.is_err());
    assert_is!(a.connection_event(), Broken(LocalProtection, _));
    assert_eq!(memory, [0; 4]);
}
