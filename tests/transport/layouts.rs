//! A buffer with a layout is packed into each link's buffers, and unpacked from them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hawser_transport::raw::{Buffer, Domain, Layout, Sink};
use hawser_transport::{Completion, Error, LinkKind, Status};

use crate::harness::{LONG, payload, scaled, settings};

test_on!([shm, tcp, verbs_scm]: layouts_are_packed_and_unpacked);

/// Blocks of three bytes with a gap of one after each, so that links cut the stream inside blocks.
struct Strided;

fn place(offset: usize) -> usize {
    offset + offset / 3
}

// SAFETY: each method copies exactly the bytes that it is asked for.
unsafe impl Layout for Strided {
    unsafe fn pack(&self, base: *const u8, offset: usize, to: *mut u8, len: usize) {
        for index in 0..len {
            // SAFETY: `Memory` has a place for every byte of the stream.
            unsafe { *to.add(index) = *base.add(place(offset + index)) };
        }
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: *const u8, len: usize) {
        for index in 0..len {
            // SAFETY: `Memory` has a place for every byte of the stream.
            unsafe { *base.add(place(offset + index)) = *from.add(index) };
        }
    }
}

#[derive(PartialEq)]
struct Memory {
    bytes: Vec<u8>,
    len: usize,
    strided: bool,
}

impl Memory {
    fn holding(stream: &[u8], strided: bool) -> Self {
        let bytes = if strided {
            stream.chunks(3).flat_map(|block| [block, &[0xAA]].concat()).collect()
        } else {
            stream.into()
        };
        Self { bytes, len: stream.len(), strided }
    }

    /// # Safety
    /// The memory is left alone until the buffer's operation completes.
    unsafe fn lend(&mut self) -> Buffer {
        let start = self.bytes.as_mut_ptr();
        // SAFETY: `holding` gave each byte of the stream its place, and the caller vouches for the time.
        unsafe {
            if self.strided {
                Buffer::with_layout(start, self.len, Arc::new(Strided))
            } else {
                Buffer::new(start, self.len)
            }
        }
    }
}

struct Completions(usize);

impl Sink for Completions {
    type Context = ();

    fn cancel_key((): &()) -> u64 {
        0
    }

    fn sent(&mut self, (): (), result: Result<(), Error>) {
        result.unwrap();
        self.0 += 1;
    }

    fn received(&mut self, (): (), _: Option<&Status>, result: Result<(), Error>, _: bool) {
        result.unwrap();
        self.0 += 1;
    }
}

fn layouts_are_packed_and_unpacked(link: LinkKind) {
    let domain = Domain::open(&settings().with_links(&[link]), Completions(0)).unwrap();
    let [a, b] = [(); 2].map(|()| domain.with(|access| access.open_endpoint()).unwrap());
    let address = domain.with(|access| access.address(b)).unwrap();
    let to = domain.with(|access| access.insert(a, &address)).unwrap();
    let deadline = Some(Instant::now() + Duration::from_secs(60));

    for len in [0, 1, 32, 33, 200, 2049, 8193, 70_001, scaled(link, 4 * LONG) + 1] {
        for (packs, unpacks, early) in [(true, true, false), (true, false, true), (false, true, true)] {
            let stream = payload(len as u64, len);
            let mut source = Memory::holding(&stream, packs);
            let mut destination = Memory::holding(&vec![0; len], unpacks);
            // SAFETY: both are next touched after the two completions.
            let (body, buffer) = unsafe { (source.lend(), destination.lend()) };
            let send = || domain.with(|access| access.send(to, 7, body, Completion::Buffered, ())).unwrap();
            let receive = || domain.with(|access| access.receive(b, 7, buffer, ())).unwrap();
            if early {
                send();
                domain.wait(deadline, |access| access.peek(b, 7).unwrap()).unwrap();
                receive();
            } else {
                receive();
                send();
            }
            domain.wait(deadline, |access| (access.sink().0 == 2).then(|| access.sink().0 = 0)).unwrap();
            assert!(destination == Memory::holding(&stream, unpacks), "{len} bytes, {packs}, {unpacks}");
        }
    }
}
