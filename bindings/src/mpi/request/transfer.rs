//! One-sided operations that travel as requests, counted so that a flush can wait for them.

use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, PoisonError};

use hawser_transport::Error;
use hawser_transport::raw::Sink;

use super::{RequestId, Requests, has_finalized};

/// A window's unfinished transfers. The counts change only under the domain's lock, and may be read without it.
pub struct Ledger {
    all: Counts,
    by_rank: Box<[Counts]>,
    has_failure: AtomicBool,
    /// The first failure that the program has yet to be told of.
    failure: Mutex<Option<Error>>,
}

#[derive(Default)]
struct Counts {
    unfinished: AtomicU32,
    /// Those of them that still use a buffer of the program's.
    borrowing: AtomicU32,
}

pub(super) struct Transfer {
    ledger: NonNull<Ledger>,
    rank: usize,
    borrows: bool,
    /// The program's request, of which it is one operation.
    request: Option<RequestId>,
}

// SAFETY: it acts as a shared reference to a ledger, which is `Sync`.
unsafe impl Send for Transfer {}

impl Ledger {
    pub fn new(ranks: usize) -> Self {
        let by_rank = (0..ranks).map(|_| Counts::default()).collect();
        Self { all: Counts::default(), by_rank, has_failure: false.into(), failure: None.into() }
    }

    #[inline(always)]
    fn counts(&self, rank: Option<usize>) -> &Counts {
        rank.map_or(&self.all, |rank| &self.by_rank[rank])
    }

    /// How many have yet to take effect: at one rank, or at all.
    #[inline(always)]
    pub fn unfinished(&self, rank: Option<usize>) -> u32 {
        self.counts(rank).unfinished.load(Acquire)
    }

    /// How many still use a buffer of the program's.
    #[inline(always)]
    pub fn borrowing(&self, rank: Option<usize>) -> u32 {
        self.counts(rank).borrowing.load(Acquire)
    }

    /// Gives each failure once.
    #[inline(always)]
    pub fn take_failure(&self) -> Result<(), Error> {
        if !self.has_failure.load(Relaxed) {
            return Ok(());
        }
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        self.has_failure.store(false, Relaxed);
        failure.take().map_or(Ok(()), Err)
    }

    #[cold]
    fn fail(&self, error: &Error) {
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        failure.get_or_insert_with(|| error.clone());
        self.has_failure.store(true, Relaxed);
    }

    #[inline(always)]
    fn count(&self, transfer: &Transfer, change: i32) {
        let add = |count: &AtomicU32| count.store(count.load(Relaxed).wrapping_add_signed(change), Release);
        for counts in [&self.by_rank[transfer.rank], &self.all] {
            if transfer.borrows {
                add(&counts.borrowing);
            }
            add(&counts.unfinished);
        }
    }
}

impl RequestId {
    /// No request has an odd address.
    #[inline(always)]
    fn of_transfer(key: usize) -> Self {
        Self(NonNull::without_provenance(NonZero::<usize>::MIN | key << 1))
    }

    #[inline(always)]
    pub(super) fn as_transfer(self) -> Option<usize> {
        let bits = self.0.addr().get();
        (bits & 1 == 1).then_some(bits >> 1)
    }
}

impl Requests {
    /// Counts a transfer, and gives the context to post it with.
    ///
    /// # Safety
    ///
    /// The ledger stays where it is until it has counted none unfinished, under the domain's lock.
    #[inline(always)]
    pub unsafe fn begin_transfer(
        &mut self,
        ledger: &Ledger,
        rank: usize,
        borrows: bool,
        request: Option<RequestId>,
    ) -> RequestId {
        let transfer = Transfer { ledger: ledger.into(), rank, borrows, request };
        ledger.count(&transfer, 1);
        if let Some(request) = request {
            self[request].pending += 1;
        }
        RequestId::of_transfer(self.transfers.insert(transfer))
    }

    #[inline(never)]
    pub(super) fn end_transfer(&mut self, key: usize, result: Result<(), Error>) {
        let transfer = self.transfers.remove(key);
        // SAFETY: the ledger still counts this transfer.
        let ledger = unsafe { transfer.ledger.as_ref() };
        // A rank may finalize without freeing its windows, as soon as the last write to it has taken effect.
        if let Err(error) = &result
            && (transfer.borrows || !has_finalized(error))
        {
            ledger.fail(error);
        }
        ledger.count(&transfer, -1);
        if let Some(request) = transfer.request {
            self.sent(request, result);
        }
    }
}
