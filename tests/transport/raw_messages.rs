//! What `raw` offers a binding beyond the safe API: tag spaces, buffering of long messages, cancelling sends, and
//! the services of regions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hawser_transport::limits::{MAX_ATOMIC, MAX_CALL};
use hawser_transport::raw::{Buffer, Domain, EndpointId, Envelope, Pattern, Service, Sink, TagSpace};
use hawser_transport::{Completion, Error, LinkKind, Peer, Place, RefusalKind, RegionOptions, Selector, Status};

use crate::harness::{payload, settings};

test_on!([shm, tcp, verbs_scm]: tag_spaces_keep_messages_apart);
test_on!([shm, tcp, verbs_scm]: an_unmatched_send_can_be_canceled);
test_on!([shm]: many_sends_can_be_canceled);
test_on!([shm, tcp, verbs_scm]: sends_within_the_buffering_limit_complete_unreceived);
test_on!([shm, tcp]: a_synchronous_send_that_failed_is_not_delivered);
test_on!([shm, tcp, verbs_scm]: a_service_answers_or_refuses_each_call);

/// Longer than every link's eager limit.
const LONG: usize = 600 << 10;

/// Each completion by its context, with the length that a receive got.
#[derive(Default)]
struct Results(HashMap<u64, Result<usize, Error>>);

impl Sink for Results {
    type Context = u64;

    fn cancel_key(context: &u64) -> u64 {
        *context
    }

    fn sent(&mut self, context: u64, result: Result<(), Error>) {
        assert!(self.0.insert(context, result.map(|()| 0)).is_none());
    }

    fn received(&mut self, context: u64, status: Option<&Status>, result: Result<(), Error>, _: bool) {
        assert!(self.0.insert(context, result.map(|()| status.unwrap().len)).is_none());
    }
}

/// A receiver, which a sender in the same domain knows as `to`.
struct Pair {
    domain: Domain<Results>,
    receiver: EndpointId,
    to: Peer,
}

fn zeros(len: usize) -> Buffer {
    vec![0; len].into_boxed_slice().into()
}

fn deadline() -> Option<Instant> {
    Some(Instant::now() + Duration::from_secs(60))
}

impl Pair {
    /// Two endpoints, and then one that sends to itself.
    fn both_kinds(link: LinkKind) -> [Self; 2] {
        [false, true].map(|is_loopback| {
            let domain = Domain::open(&settings().with_links(&[link]), Results::default()).unwrap();
            let (receiver, to) = domain.with(|access| {
                let sender = access.open_endpoint().unwrap();
                let receiver = if is_loopback { sender } else { access.open_endpoint().unwrap() };
                let address = access.address(receiver).unwrap();
                (receiver, access.insert(sender, &address).unwrap())
            });
            Self { domain, receiver, to }
        })
    }

    fn send(&self, envelope: impl Into<Envelope>, len: usize, completion: Completion, context: u64) {
        self.domain.with(|access| access.send(self.to, envelope, zeros(len), completion, context)).unwrap();
    }

    fn result(&self, context: u64) -> Result<usize, Error> {
        self.domain.wait(deadline(), |access| access.sink().0.remove(&context)).unwrap()
    }

    /// The length of the message that `pattern` matches.
    fn receive(&self, pattern: impl Into<Pattern>) -> usize {
        self.domain.with(|access| access.receive(self.receiver, pattern, zeros(LONG), u64::MAX)).unwrap();
        self.result(u64::MAX).unwrap()
    }

    fn await_arrival(&self, tag: u64) {
        self.domain.wait(deadline(), |access| access.peek(self.receiver, tag).unwrap()).unwrap();
    }
}

fn tag_spaces_keep_messages_apart(link: LinkKind) {
    for pair in Pair::both_kinds(link) {
        let spaces = [0, 1, u64::MAX].map(TagSpace::new);
        for (len, space) in spaces.into_iter().enumerate() {
            pair.send(Envelope::in_space(space, 7), len, Completion::Buffered, len as u64);
        }
        pair.send(7, 100, Completion::Buffered, 100);
        assert_eq!(pair.receive(Selector::tagged(0).ignoring(u64::MAX)), 100);
        for (len, space) in spaces.into_iter().enumerate().rev() {
            assert_eq!(pair.receive(Pattern::in_space(space, None, 0, u64::MAX)), len);
        }
    }
}

fn an_unmatched_send_can_be_canceled(link: LinkKind) {
    for pair in Pair::both_kinds(link) {
        let cancel = |key| pair.domain.with(|access| access.cancel_send(pair.to, key));

        // Between two endpoints this one still waits for its connection.
        pair.domain.with(|access| {
            access.send(pair.to, 7, zeros(LONG), Completion::Buffered, 1).unwrap();
            access.cancel_send(pair.to, 1);
        });
        assert!(matches!(pair.result(1), Err(Error::Canceled)));

        for (len, completion) in [(8, Completion::Matched), (9000, Completion::Matched), (LONG, Completion::Buffered)] {
            pair.send(7, len, completion, 1);
            pair.send(7, len - 1, completion, 2);
            pair.await_arrival(7);
            cancel(1);
            assert!(matches!(pair.result(1), Err(Error::Canceled)), "{len} bytes");

            // Once a message is claimed, it is too late.
            let (_, claim) = pair.domain.wait(deadline(), |access| access.claim(pair.receiver, 7).unwrap()).unwrap();
            cancel(2);
            pair.send(8, 0, Completion::Delivered, 3);
            assert_eq!((pair.receive(8), pair.result(3).unwrap()), (0, 0));
            pair.domain.with(|access| access.receive_claimed(claim, zeros(LONG), 4)).unwrap();
            assert_eq!((pair.result(4).unwrap(), pair.result(2).unwrap()), (len - 1, 0));
        }
    }
}

fn many_sends_can_be_canceled(link: LinkKind) {
    // So many that they outrun their credits, and that cancels which each walked all the others would not finish.
    const SENDS: u64 = 40_000;
    for pair in Pair::both_kinds(link) {
        (0..SENDS).for_each(|key| pair.send(7, 8, Completion::Matched, key));
        pair.await_arrival(7);
        (0..SENDS).rev().for_each(|key| pair.domain.with(|access| access.cancel_send(pair.to, key)));
        assert!((0..SENDS).all(|key| matches!(pair.result(key), Err(Error::Canceled))));
    }
}

fn sends_within_the_buffering_limit_complete_unreceived(link: LinkKind) {
    for pair in Pair::both_kinds(link) {
        pair.domain.with(|access| access.set_buffering_limit(pair.receiver, LONG - 1)).unwrap();
        pair.send(1, LONG, Completion::Buffered, 1);
        pair.send(2, LONG - 1, Completion::Buffered, 2);
        pair.result(2).unwrap();
        pair.await_arrival(2);
        assert!(pair.domain.with(|access| access.sink().0.is_empty()), "the longer send did not wait");
        assert_eq!((pair.receive(2), pair.receive(1), pair.result(1).unwrap()), (LONG - 1, LONG, 0));

        // Receives that come at all moments, also in the middle of the buffering, get the right bytes.
        let message = payload(1, LONG - 1);
        for polls in (0..40).map(|step| step * step * 20) {
            let mut received = vec![0; LONG - 1];
            let body = message.clone().into_boxed_slice().into();
            pair.domain.with(|access| access.send(pair.to, 3, body, Completion::Buffered, 3)).unwrap();
            (0..polls).find_map(|_| pair.domain.poll(|access| access.sink().0.contains_key(&3).then_some(())));
            // SAFETY: `received` is next touched after the receive has completed.
            let buffer = unsafe { Buffer::new(received.as_mut_ptr(), received.len()) };
            pair.domain.with(|access| access.receive(pair.receiver, 3, buffer, 4)).unwrap();
            assert_eq!((pair.result(4).unwrap(), pair.result(3).unwrap()), (LONG - 1, 0));
            assert!(received == message);
        }
    }
}

fn a_synchronous_send_that_failed_is_not_delivered(link: LinkKind) {
    let [pair, _] = Pair::both_kinds(link);
    pair.send(7, 8, Completion::Matched, 1);
    pair.await_arrival(7);
    assert!(pair.domain.with(|access| access.provoke_dto_error(pair.to)));
    assert!(matches!(pair.result(1), Err(Error::Peer(_))));
    // Once this has arrived, the receiver too has seen the first connection end.
    pair.send(8, 0, Completion::Buffered, 2);
    pair.await_arrival(8);
    pair.domain.with(|access| access.receive(pair.receiver, 7, zeros(8), 3)).unwrap();
    assert!(matches!(pair.result(3), Err(Error::Peer(_))));
}

/// Answers with the end of its input, if the selector is the address.
struct Echo;

impl Service for Echo {
    fn serve(&self, address: u64, selector: u32, input: &[u8], output: &mut [u8]) -> Result<(), RefusalKind> {
        output.copy_from_slice(&input[input.len() - output.len()..]);
        if address == u64::from(selector) { Ok(()) } else { Err(RefusalKind::OutOfBounds) }
    }
}

fn a_service_answers_or_refuses_each_call(link: LinkKind) {
    for pair in Pair::both_kinds(link) {
        // SAFETY: the regions have no bytes.
        let register = || pair.domain.with(|access| unsafe { access.register(&mut 0, 0, RegionOptions::default(), 0) });
        let (key, unserved) = (register().unwrap(), register().unwrap());
        pair.domain.with(|access| access.set_service(key, Arc::new(Echo))).unwrap();
        let call = |key, selector, input: &[u8], output_len| {
            let mut output = vec![0u8; output_len];
            // SAFETY: the vector is left alone until the call has completed.
            let into = unsafe { Buffer::new(output.as_mut_ptr(), output_len) };
            Buffer::with_slice(input, |input| {
                pair.domain
                    .with(|access| access.call_service(pair.to, Place { key, address: 7 }, selector, input, into, 1))
            })?;
            pair.result(1).map(|_| output)
        };
        for (input_len, output_len) in [(0, 0), (8, 8), (100, 0), (MAX_CALL, MAX_ATOMIC)] {
            let input: Vec<u8> = (0..input_len).map(|index| (index % 251) as u8).collect();
            assert_eq!(call(key, 7, &input, output_len).unwrap(), input[input_len - output_len..]);
        }
        let refusal = |key, selector| match call(key, selector, &[1], 1) {
            Err(Error::Refused(refusal)) => refusal.kind,
            other => panic!("{other:?}"),
        };
        assert_eq!([refusal(key, 8), refusal(unserved, 7)], [RefusalKind::OutOfBounds, RefusalKind::NoRight]);
        assert!(matches!(call(key, 7, &vec![0; MAX_CALL + 1], 0), Err(Error::TooLong { .. })));
        pair.domain.close_region(key).unwrap();
        assert_eq!(refusal(key, 7), RefusalKind::UnknownKey);
    }
}
