//! Eight-byte messages on shm, through the calls that the MPI binding makes, for `scripts/count-instructions`.
//!
//! Both ends are in one thread, so that each message is in the ring before its wait begins, and no count depends on
//! timing.

use std::ptr::NonNull;

use hawser_transport::raw::{Buffer, Domain, EndpointId, Envelope, Pattern, Sink, TagSpace, WaitPolicy};
use hawser_transport::{Error, LinkKind, Peer, Settings, Status};

const MESSAGES: u64 = 100_000;

enum Request {
    Pending,
    Received(usize),
    Failed,
}

#[derive(Clone, Copy)]
struct RequestRef(NonNull<Request>);

// SAFETY: a request is reached only under the domain's lock.
unsafe impl Send for RequestRef {}

struct Requests;

impl Sink for Requests {
    type Context = RequestRef;

    fn cancel_key(request: &RequestRef) -> u64 {
        request.0.addr().get() as u64
    }

    fn sent(&mut self, _: RequestRef, _: Result<(), Error>) {}

    #[inline(always)]
    fn received(&mut self, request: RequestRef, status: Option<&Status>, result: Result<(), Error>, _: bool) {
        let outcome = match (status, result) {
            (Some(status), Ok(())) => Request::Received(status.len),
            _ => Request::Failed,
        };
        // SAFETY: the caller keeps its request until it is no longer pending.
        unsafe { request.0.write(outcome) };
    }
}

struct Rank {
    domain: Domain<Requests>,
    endpoint: EndpointId,
}

impl Rank {
    fn open() -> Result<Self, Error> {
        let domain = Domain::open(&Settings::default().with_links(&[LinkKind::Shm]), Requests)?;
        let endpoint = domain.with(|access| access.open_endpoint())?;
        Ok(Self { domain, endpoint })
    }

    fn insert(&self, other: &Self) -> Result<Peer, Error> {
        let address = other.domain.with(|access| access.address(other.endpoint))?;
        self.domain.with(|access| access.insert(self.endpoint, &address))
    }
}

/// What `MPI_Send` does.
///
/// # Safety
/// `data` is readable for `len` bytes.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn counted_send(rank: &Rank, to: u64, space: u64, tag: u64, data: *mut u8, len: usize) -> bool {
    // SAFETY: an inject is done with the bytes when it returns.
    let body = unsafe { Buffer::new(data, len) };
    let envelope = Envelope::in_space(TagSpace::new(space), tag);
    let to = Peer::from_bits(to);
    rank.domain.try_short(
        #[inline(always)]
        |short| short.try_send(to, envelope, &body),
    ) || inject(rank, to, envelope, &body)
}

#[inline(never)]
fn inject(rank: &Rank, to: Peer, envelope: Envelope, body: &Buffer) -> bool {
    rank.domain.with(|access| access.inject(to, envelope, body).is_ok())
}

/// What `MPI_Recv` does.
///
/// # Safety
/// `data` is writable for `len` bytes.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn counted_receive(rank: &Rank, from: u64, space: u64, tag: u64, data: *mut u8, len: usize) -> bool {
    // SAFETY: the receive is over when this returns.
    let mut buffer = unsafe { Buffer::new(data, len) };
    let pattern = Pattern::in_space(TagSpace::new(space), Some(Peer::from_bits(from)), tag, 0);
    let mut received = 0;
    if rank.domain.try_receive(rank.endpoint, pattern, &mut buffer, |status| received = status.len) {
        return received == len;
    }
    // SAFETY: the contract is the same.
    unsafe { counted_post_and_wait(rank, from, space, tag, data, len) }
}

/// What `MPI_Irecv` and `MPI_Wait` do.
///
/// # Safety
/// `data` is writable for `len` bytes.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn counted_post_and_wait(
    rank: &Rank,
    from: u64,
    space: u64,
    tag: u64,
    data: *mut u8,
    len: usize,
) -> bool {
    let mut request = Request::Pending;
    let context = RequestRef(NonNull::from(&mut request));
    // SAFETY: the receive is over when this returns.
    let buffer = || unsafe { Buffer::new(data, len) };
    let pattern = Pattern::in_space(TagSpace::new(space), Some(Peer::from_bits(from)), tag, 0);
    let is_posted = rank.domain.try_short(
        #[inline(always)]
        |short| short.try_post(rank.endpoint, pattern, buffer(), |_| context),
    );
    if !is_posted && !post(rank, pattern, buffer(), context) {
        return false;
    }
    let mut hook = || false;
    let outcome = rank.domain.wait_with(
        &mut WaitPolicy::until(None).with_hook(Some(&mut hook)),
        #[inline(always)]
        // SAFETY: the request is alive, and the lock keeps `received` from writing it meanwhile.
        move |_| match unsafe { context.0.read() } {
            Request::Pending => None,
            Request::Received(received) => Some(received == len),
            Request::Failed => Some(false),
        },
    );
    outcome == Some(true)
}

#[inline(never)]
fn post(rank: &Rank, pattern: Pattern, buffer: Buffer, context: RequestRef) -> bool {
    rank.domain.with(|access| access.receive(rank.endpoint, pattern, buffer, context).is_ok())
}

fn main() -> Result<(), Error> {
    let is_posting = std::env::args().any(|argument| argument == "post");
    let receive = if is_posting { counted_post_and_wait } else { counted_receive };
    let (sender, receiver) = (Rank::open()?, Rank::open()?);
    let (to, from) = (sender.insert(&receiver)?.to_bits(), receiver.insert(&sender)?.to_bits());
    let (space, tag, len) = std::hint::black_box((1, 7, 8));
    for mut number in 0..MESSAGES {
        // SAFETY: the number is 8 bytes.
        assert!(unsafe { counted_send(&sender, to, space, tag, (&raw mut number).cast(), len) });
        // The sender takes its credits back, as any rank does that ever waits.
        sender.domain.progress();
        while sender.domain.with(|access| access.is_connecting()) {
            sender.domain.progress();
            receiver.domain.progress();
        }
        let mut received = u64::MAX;
        // SAFETY: so is this one.
        assert!(unsafe { receive(&receiver, from, space, tag, (&raw mut received).cast(), len) });
        assert_eq!(received, number);
    }
    println!("{MESSAGES}");
    Ok(())
}
