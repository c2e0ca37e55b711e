//! Completion flags.

use std::time::Duration;

use dapl_core::ConnectionEvent::Disconnected;
use dapl_core::DtoError::{Flushed, RemoteAccess};
use dapl_core::Error::InvalidState;
use dapl_core::Operation::{Read, Receive, Send, Write};
use dapl_core::{Close, Cno, Ep, EpState, RemoteBuffer, Work};

use crate::harness::{World, pattern};

on_links!([shm, tcp4, sim, verbs_scm]:
    a_suppressed_operation_is_reported_only_if_it_fails,
    a_fenced_write_waits_for_the_read_that_fills_its_source_and_a_graceful_close_for_both,
);
on_links!([shm, sim]: an_abrupt_close_flushes_fenced_work_in_order);
on_links!([shm, tcp4]: unsignalled_and_unsolicited_completions_are_queued_in_silence);

fn a_suppressed_operation_is_reported_only_if_it_fails(world: &World) {
    let (a, b) = world.pair();
    let (source, target) = (a.region(b"data"), b.blank(4));
    a.ep.post_write(&[source.segment(..)], target.remote(), Work::new(1).suppressed(true)).unwrap();
    a.ep.post_write(&[source.segment(..)], target.remote(), 2).unwrap();
    a.completes(Write, 2, Ok(4));
    let beyond = RemoteBuffer { address: target.remote().address + 1, ..target.remote() };
    a.ep.post_write(&[source.segment(..)], beyond, Work::new(3).suppressed(true)).unwrap();
    a.completes(Write, 3, Err(RemoteAccess));
    assert_eq!((a.ep.counters().posted(Write).count, a.ep.counters().posted(Write).bytes), (3, 12));
}

fn a_fenced_write_waits_for_the_read_that_fills_its_source_and_a_graceful_close_for_both(world: &World) {
    let (a, b) = world.pair();
    let bytes = pattern(1, 100_000);
    let (from, through, to, inbox) = (b.region(&bytes), a.blank(bytes.len()), b.blank(bytes.len()), b.receive(8, 9));
    a.ep.post_read(&[through.segment(..)], from.remote(), 1).unwrap();
    a.ep.post_write(&[through.segment(..)], to.remote(), Work::new(2).fenced(true)).unwrap();
    a.ep.post_send(&[through.segment(..8)], 3).unwrap();
    a.ep.disconnect(Close::Graceful).unwrap();
    assert_is!(a.ep.state(), EpState::DisconnectPending | EpState::Disconnected);
    for (operation, cookie, len) in [(Read, 1, bytes.len()), (Write, 2, bytes.len()), (Send, 3, 8)] {
        a.completes(operation, cookie, Ok(len));
    }
    assert_eq!(a.connection_event(), Disconnected);
    b.completes(Receive, 9, Ok(8));
    assert!(to.segment(..).to_vec().unwrap() == bytes);
    assert_eq!(inbox.segment(..).to_vec().unwrap(), bytes[..8]);
}

fn an_abrupt_close_flushes_fenced_work_in_order(world: &World) {
    let (a, b) = world.pair();
    let (from, through) = (b.blank(64 << 20), a.blank(64 << 20));
    a.ep.post_read(&[through.segment(..)], from.remote(), 1).unwrap();
    a.ep.post_send(&[], Work::new(2).fenced(true)).unwrap();
    assert_eq!(a.ep.outstanding().requests, 2);
    a.ep.disconnect(Close::Graceful).unwrap();
    assert_is!(a.ep.post_send(&[], 3), Err(InvalidState(_)));
    a.ep.disconnect(Close::Abrupt).unwrap();
    a.completes(Read, 1, Err(Flushed));
    a.completes(Send, 2, Err(Flushed));
    assert_eq!((a.connection_event(), a.ep.outstanding().requests), (Disconnected, 0));
}

fn unsignalled_and_unsolicited_completions_are_queued_in_silence(world: &World) {
    let a = world.node().side();
    let b = world.node().side_with(|pz, evd| Ep::builder(pz, evd).solicited_wait(true).build().unwrap());
    a.join(&b);
    let cnos = [&a, &b].map(|side| Cno::new(&side.ia).inspect(|cno| side.evd.set_cno(Some(cno)).unwrap()).unwrap());
    for (work, is_heard) in [(Work::new(1).unsignalled(true), false), (Work::new(1).solicited(true), true)] {
        b.receive(0, 2);
        a.ep.post_send(&[], work).unwrap();
        world.until(|| (a.ep.outstanding().requests == 0).then_some(()));
        for (cno, side) in cnos.iter().zip([&a, &b]) {
            assert_eq!(cno.wait(Some(Duration::ZERO)).unwrap(), is_heard.then(|| side.evd.id()));
        }
        a.completes(Send, 1, Ok(0));
        b.completes(Receive, 2, Ok(0));
    }
}
