//! Peers that die, and peers that only look dead.

use std::iter;
use std::time::Duration;

use hawser_transport::{Completion, Endpoint, Error, FailureKind, LinkKind, Manager, Request, Selector};

use crate::harness::remote::Remote;
use crate::harness::{
    Footprint, LONG, Role, SHORT, failure_of, is_verbs, log, open, payload, promptly, scaled, settings, tags,
};

test_on!([shm, tcp, verbs]:
    killing_a_receiver_ends_its_senders_operations,
    killing_a_sender_ends_its_receivers_operations,
    a_full_queue_gives_way_to_an_error,
    an_offer_from_a_dead_sender_fails_its_receive,
    a_peer_that_died_before_any_connection_is_noticed,
    a_stopped_peer_is_not_condemned,
);

const PROMPTLY: Duration = Duration::from_secs(1);

/// Under `ucm`, it gives a silent peer up in four seconds instead of half a minute.
fn open_impatient(link: LinkKind) -> Endpoint {
    let mut settings = settings().with_links(&[link]);
    if settings.manager == Manager::Ucm {
        settings.manager_retries = 5;
    }
    // Striping would open a second device, which then stays open.
    if let Some(device) = test_support::next_rdma_device() {
        settings = settings.with_rdma_device(&device);
    }
    Endpoint::with_settings(&settings).unwrap()
}

fn from(remote: &Remote, tag: u64) -> Selector {
    Selector::tagged(tag).from(remote.peer)
}

fn check_echo(endpoint: &Endpoint, echo: &Remote) {
    let (sent, mut buffer) = (payload(1, LONG), vec![0; LONG]);
    endpoint.send(echo.peer, tags::DATA, &sent).unwrap();
    endpoint.recv(from(echo, tags::DATA), &mut buffer).unwrap();
    assert!(buffer == sent);
}

#[track_caller]
fn ended<T>(link: LinkKind, mut request: Request<'_, T>) -> (Result<T, Error>, Vec<u8>) {
    // On an emulated device, the tries at a listener that is gone can alone take a second.
    let patience = if is_verbs(link) { promptly().max(10 * PROMPTLY) } else { PROMPTLY };
    assert!(request.test_for(patience), "an operation outlived its peer by {patience:?}");
    request.wait()
}

/// Lets `round` kill one victim after another in mid-transfer, while a third peer carries on.
fn kill_in_turn(link: LinkKind, role: Role, round: impl Fn(&Endpoint, &mut Remote, usize, usize)) {
    // librdmacm keeps a device open for good, from its first use, and there may be two.
    drop([open(link), open(link)]);
    let before = Footprint::now();
    let endpoint = open_impatient(link);
    let bystander = Remote::spawn(&endpoint, link, Role::Echo, LONG);
    check_echo(&endpoint, &bystander);
    let connected = Footprint::now();

    let mut random = fastrand::Rng::with_seed(1);
    for len in [SHORT, 4000, LONG, 8 * LONG].repeat(scaled(link, 3)) {
        let mut victim = Remote::spawn(&endpoint, link, role, len);
        let unanswered = endpoint.start_recv(from(&victim, tags::UNUSED), vec![]);
        round(&endpoint, &mut victim, len, 1 + random.usize(..=(4 * LONG / len).min(scaled(link, 2000))));
        failure_of(victim.peer, &victim.address, ended(link, unanswered).0);
        let later = endpoint.start_send(victim.peer, tags::DATA, vec![0], Completion::Delivered);
        failure_of(victim.peer, &victim.address, ended(link, later).0);
        assert_eq!(endpoint.link(victim.peer), None);
        drop(victim);

        check_echo(&endpoint, &bystander);
        connected.await_return(1);
    }
    endpoint.close().unwrap();
    drop(bystander);
    assert_eq!(Footprint::now(), before);
}

fn killing_a_receiver_ends_its_senders_operations(link: LinkKind) {
    kill_in_turn(link, Role::Sink, |endpoint, victim, len, warm_up| {
        let bytes = vec![0; len];
        (0..warm_up).for_each(|_| endpoint.send_until(victim.peer, tags::DATA, &bytes, Completion::Matched).unwrap());
        let start = |tag, completion| endpoint.start_send(victim.peer, tag, bytes.clone(), completion);
        let unwanted = start(tags::UNUSED, Completion::Matched);
        let under_way =
            [Completion::Buffered, Completion::Delivered, Completion::Matched].map(|c| start(tags::DATA, c));
        victim.kill();

        failure_of(victim.peer, &victim.address, ended(link, unwanted).0);
        for result in under_way.map(|send| ended(link, send).0).into_iter().filter(Result::is_err) {
            failure_of(victim.peer, &victim.address, result);
        }
    });
}

fn killing_a_sender_ends_its_receivers_operations(link: LinkKind) {
    kill_in_turn(link, Role::Source, |endpoint, victim, len, warm_up| {
        let (selector, sent) = (from(victim, tags::DATA), payload(0, len));
        let start = || endpoint.start_recv(selector, vec![0; len]);
        (0..warm_up).for_each(|_| assert!(start().wait().0.is_ok()));
        let mut receive = start();
        victim.kill();

        // Whatever is still reported as received must be whole.
        let error = loop {
            match ended(link, receive) {
                (Ok(_), buffer) => assert!(buffer == sent),
                (error, _) => break error,
            }
            receive = start();
        };
        failure_of(victim.peer, &victim.address, error);
    });
}

fn a_full_queue_gives_way_to_an_error(link: LinkKind) {
    let endpoint = open_impatient(link);
    let mut remote = Remote::spawn(&endpoint, link, Role::Sink, 0);
    endpoint.send_until(remote.peer, tags::DATA, &[], Completion::Matched).unwrap();
    remote.stop();
    let peer = remote.peer;
    let inject = || endpoint.inject(peer, tags::DATA, &[0; SHORT]);
    let is_busy = |result: &_| matches!(result, Err(Error::TryAgain));
    assert!(is_busy(&iter::repeat_with(inject).find(Result::is_err).unwrap()));
    let queued = endpoint.start_send(remote.peer, tags::DATA, vec![0; SHORT], Completion::Delivered);
    remote.kill();

    failure_of(remote.peer, &remote.address, ended(link, queued).0);
    let lasting = iter::repeat_with(inject).find(|result| result.is_err() && !is_busy(result)).unwrap();
    failure_of(remote.peer, &remote.address, lasting);
}

fn an_offer_from_a_dead_sender_fails_its_receive(link: LinkKind) {
    let endpoint = open_impatient(link);
    let mut remote = Remote::spawn(&endpoint, link, Role::Source, LONG);
    let claimed = endpoint.claim(tags::DATA, Duration::MAX).unwrap().unwrap();
    remote.kill();
    failure_of(remote.peer, &remote.address, ended(link, claimed.start_recv(vec![0; LONG])).0);
    failure_of(remote.peer, &remote.address, endpoint.peek(from(&remote, tags::DATA), 5 * promptly()));
}

fn a_peer_that_died_before_any_connection_is_noticed(link: LinkKind) {
    let endpoint = open_impatient(link);
    let mut remotes = [(); 3].map(|()| Remote::spawn(&endpoint, link, Role::Idle, 0));
    remotes.iter_mut().for_each(Remote::kill);
    let [sent_to, awaited, probed] = &remotes;

    let send = endpoint.start_send(sent_to.peer, tags::DATA, vec![0], Completion::Buffered);
    assert_eq!(failure_of(sent_to.peer, &sent_to.address, ended(link, send).0).kind, FailureKind::Unreachable);
    // A receive waits a second before it looks.
    let mut receive = endpoint.start_recv(from(awaited, tags::DATA), vec![]);
    failure_of(probed.peer, &probed.address, endpoint.peek(from(probed, tags::DATA), 5 * promptly()));
    assert!(receive.test_for(5 * promptly()));
    failure_of(awaited.peer, &awaited.address, receive.wait().0);
}

fn a_stopped_peer_is_not_condemned(link: LinkKind) {
    let endpoint = open(link);
    let remotes = [(); 2].map(|()| Remote::spawn(&endpoint, link, Role::Echo, LONG));
    // One stops with a connection open, the other before there is one.
    check_echo(&endpoint, &remotes[0]);
    remotes.iter().for_each(Remote::stop);
    let sends =
        remotes.each_ref().map(|to| endpoint.start_send(to.peer, tags::DATA, payload(0, LONG), Completion::Matched));
    let mut echoes = remotes.each_ref().map(|remote| endpoint.start_recv(from(remote, tags::DATA), vec![0; LONG]));

    assert!(!echoes[0].test_for(3 * PROMPTLY) && !echoes[1].test());
    remotes.iter().for_each(Remote::resume);
    sends.into_iter().for_each(|send| send.wait().0.unwrap());
    echoes.into_iter().for_each(|echo| assert!(echo.wait().1 == payload(0, LONG)));
    assert_eq!(log::lines(), [""; 0]);
}
