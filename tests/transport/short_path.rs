//! The short calls of `raw` do what the general ones would, or nothing.

use std::time::{Duration, Instant};

use hawser_transport::raw::{Buffer, Domain, Sink};
use hawser_transport::{Error, LinkKind, Status};

use crate::harness::settings;

test_on!([shm]: a_receive_without_a_request_never_overtakes_or_truncates);

/// The lengths that posted receives got.
struct Lengths(Vec<usize>);

impl Sink for Lengths {
    type Context = ();

    fn cancel_key((): &()) -> u64 {
        0
    }

    fn sent(&mut self, (): (), _: Result<(), Error>) {}

    fn received(&mut self, (): (), status: Option<&Status>, _: Result<(), Error>, _: bool) {
        self.0.extend(status.map(|status| status.message_len));
    }
}

fn a_receive_without_a_request_never_overtakes_or_truncates(link: LinkKind) {
    let [a, b] = [(); 2].map(|()| Domain::open(&settings().with_links(&[link]), Lengths(Vec::new())).unwrap());
    let (at, address) = b.with(|access| access.open_endpoint().map(|at| (at, access.address(at).unwrap()))).unwrap();
    let to = a.with(|access| access.open_endpoint().and_then(|from| access.insert(from, &address))).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    let send = |tag: u64, len: usize| {
        let body = Buffer::from(vec![len as u8; len].into_boxed_slice());
        a.with(|access| access.inject(to, tag, &body)).unwrap();
    };
    let try_receive = |tag: u64, room: usize| {
        let (mut bytes, mut len) = (vec![0; room], 0);
        // SAFETY: the buffer is dropped before the bytes are read.
        let mut buffer = unsafe { Buffer::new(bytes.as_mut_ptr(), room) };
        let is_received = b.try_receive(at, tag.into(), &mut buffer, |status| len = status.len);
        drop(buffer);
        assert!(bytes[..len].iter().all(|&byte| byte == len as u8) && bytes[len..].iter().all(|&byte| byte == 0));
        is_received.then_some(len)
    };
    // A pass that is due makes it decline, and may turn the message into an early one.
    let receive = |tag, room| loop {
        assert!(Instant::now() < deadline);
        match try_receive(tag, room) {
            Some(len) => break len,
            None => _ = b.progress(),
        }
    };

    for len in [0, 8, 32, 33, 200, 4096].repeat(20) {
        send(1, len);
        assert_eq!(try_receive(2, 4096), None, "another tag");
        assert!(len == 0 || try_receive(1, len - 1).is_none(), "too little room");
        assert_eq!(receive(1, 4096), len);

        b.with(|access| access.receive(at, 1, Buffer::empty(), ())).unwrap();
        send(1, len);
        send(1, 5);
        assert_eq!(receive(1, 4096), 5);
        assert_eq!(b.with(|access| access.sink().0.pop()), Some(len), "the posted receive is older");
    }
}
