//! CNOs, software events, and the ends of waits.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use dapl_core::ConnectionEvent::{Disconnected, NonPeerRejected};
use dapl_core::Error::{Aborted, QueueFull, Unwaitable};
use dapl_core::{Cno, Error, Evd, Event, Waited};

use crate::harness::{PATIENCE, World};

const NOW: Option<Duration> = Some(Duration::ZERO);

on_links!([shm]:
    a_full_evd_refuses_a_software_event_without_overflowing,
    a_cno_reports_each_enabled_evd_once,
    an_evd_with_a_waiter_leaves_its_cno_silent,
    an_unwaitable_evd_ends_its_wait_and_can_still_be_dequeued,
    closing_an_ia_ends_what_is_its_own_and_not_its_siblings,
);
on_links!([shm, tcp4, verbs_scm]: an_agent_is_called_once_while_the_program_is_away);

/// Does `action` while another thread waits on `evd`, and gives how that wait ended.
fn during_a_wait(world: &World, evd: &Evd, action: impl FnOnce()) -> Result<Waited, Error> {
    thread::scope(|scope| {
        let waiter = scope.spawn(|| evd.wait(1, Some(PATIENCE)));
        world.until(|| (evd.counters().blocked_waits > 0).then_some(()));
        action();
        waiter.join().unwrap()
    })
}

fn a_full_evd_refuses_a_software_event_without_overflowing(world: &World) {
    let ia = world.open();
    let evd = Evd::new(&ia, 1).unwrap();
    evd.post(7).unwrap();
    assert_is!(evd.post(8), Err(QueueFull(_)));
    assert_is!(evd.dequeue(), Ok(Some(Event::Software(7))));
    assert_is!(evd.dequeue(), Ok(None));
    assert_is!(ia.async_evd().dequeue(), Ok(None));
    assert_eq!((evd.counters().found, evd.counters().not_found), (1, 1));
}

fn a_cno_reports_each_enabled_evd_once(world: &World) {
    let ia = world.open();
    let (cno, evds) = (Cno::new(&ia).unwrap(), [(); 4].map(|()| Evd::new(&ia, 8).unwrap()));
    evds.iter().for_each(|evd| evd.set_cno(Some(&cno)).unwrap());
    evds[2].set_enabled(false);
    [1, 0, 1, 2, 3].into_iter().for_each(|index| evds[index].post(0).unwrap());
    evds[3].set_cno(None).unwrap();
    let reports = [(); 3].map(|()| cno.wait(NOW).unwrap());
    assert_eq!(reports, [Some(evds[1].id()), Some(evds[0].id()), None]);
    evds[2].set_enabled(true);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| cno.wait(Some(PATIENCE)).unwrap());
        evds[2].post(0).unwrap();
        assert_eq!(waiter.join().unwrap(), Some(evds[2].id()));
    });
    assert!(evds[0].set_cno(Some(&Cno::new(&world.open()).unwrap())).is_err());
}

fn an_evd_with_a_waiter_leaves_its_cno_silent(world: &World) {
    let ia = world.open();
    let (cno, evd) = (Cno::new(&ia).unwrap(), Evd::new(&ia, 8).unwrap());
    evd.set_cno(Some(&cno)).unwrap();
    let waited = during_a_wait(world, &evd, || evd.post(5).unwrap());
    assert_is!(waited, Ok(Waited { event: Some(Event::Software(5)), .. }));
    assert_eq!(cno.wait(NOW).unwrap(), None);
}

fn an_unwaitable_evd_ends_its_wait_and_can_still_be_dequeued(world: &World) {
    let evd = Evd::new(&world.open(), 8).unwrap();
    let ban_briefly = || [false, true].into_iter().for_each(|is_waitable| evd.set_waitable(is_waitable));
    assert_is!(during_a_wait(world, &evd, ban_briefly), Err(Unwaitable));
    evd.set_waitable(false);
    (1..=2).for_each(|value| evd.post(value).unwrap());
    assert_is!(evd.wait(1, None), Err(Unwaitable));
    assert_is!(evd.dequeue(), Ok(Some(Event::Software(1))));
    evd.set_waitable(true);
    assert_is!(evd.wait(1, None), Ok(Waited { event: Some(Event::Software(2)), .. }));
}

fn closing_an_ia_ends_what_is_its_own_and_not_its_siblings(world: &World) {
    let closing = world.node();
    let sibling = world.node_on(closing.ia.sibling().unwrap().into());
    let (a, b, c, d) = (closing.side(), world.node().side(), sibling.side(), world.node().side());
    b.join(&a);
    d.join(&c);
    let (psp, cno) = (closing.listen(), Cno::new(&closing.ia).unwrap());
    assert_is!(during_a_wait(world, &closing.requests, || closing.ia.close()), Err(Aborted));
    assert_is!(cno.wait(None), Err(Aborted));
    assert_is!(a.evd.dequeue(), Ok(Some(Event::Connection { event: Disconnected, .. })));
    assert_eq!(b.connection_event(), Disconnected);
    b.ep.reset().unwrap();
    b.dial(&psp, &[]);
    assert_is!(b.connection_event(), NonPeerRejected(_));
    c.reaches(&d);
}

fn an_agent_is_called_once_while_the_program_is_away(world: &World) {
    let (a, b) = world.pair();
    let (cno, (report, reports)) = (Cno::new(&b.ia).unwrap(), mpsc::channel());
    b.evd.set_cno(Some(&cno)).unwrap();
    let evd = b.evd.clone();
    cno.set_agent(move |id| report.send((id, evd.dequeue())).unwrap());
    b.receive(4, 1);
    a.send(b"ping", 2);
    assert_is!(reports.recv_timeout(PATIENCE), Ok((id, Ok(Some(Event::Completion(_))))) if id == b.evd.id());
    assert!(!cno.has_agent());
}
