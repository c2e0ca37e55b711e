//! Immediate and persistent reductions whose elements cannot be reduced where they lie.
//!
//! The collective works on a copy, and the last step is deferred to a call that completes requests. Padded pairs only
//! have to be copied back then.
//!
//! The program's function may run only in such a call. No other rank may wait for it, since this one may first block
//! in the host, in a call that needs that rank. So the collective only gathers the operands, and each rank that wants a
//! result combines them for itself.

use hawser_transport::raw::{Block, Blocks, Collective, Operands};

use super::call::{Call, Outcome, require};
use super::host_operator::Aligned;
use super::operands::{Arguments, Form, Kind};
use crate::mpi::request::Hold;

/// What such a reduction does before and after its collective.
pub struct Deferred {
    arguments: Arguments,
    _memory: Aligned,
    /// Where the copy of the input goes.
    loaded: *mut u8,
    arrived: Arrived,
    _holds: [Option<Hold>; 2],
}

/// What the collective leaves: so many `vectors` of `count` items each, one after another, to be combined in order.
#[derive(Clone, Copy)]
struct Arrived {
    first: *mut u8,
    vectors: usize,
    count: usize,
}

/// Whether gathering a vector of `len` bytes from each rank costs no more than the host's tree would.
fn suits_gathering(len: usize, ranks: usize) -> bool {
    /// What a call of the program's function and a step of a tree cost besides their bytes, in bytes.
    const CALL: usize = 256;
    const STEP: usize = 8 << 10;
    const MOST_MEMORY: usize = 64 << 20;
    let steps = ranks.next_power_of_two().ilog2() as usize;
    ranks == 2 || (len <= MOST_MEMORY / ranks && (ranks - 1) * (len + CALL) <= steps * (len + len / 2 + STEP))
}

impl Deferred {
    /// Starts or plans a reduction whose output is as long as its input.
    ///
    /// # Safety
    ///
    /// These are the `arguments` of `call`.
    #[inline(never)]
    pub(super) unsafe fn reduce(call: &mut Call<'_>, arguments: Arguments, kind: Kind) -> Outcome {
        let (rank, size, count) = (call.rank(), call.size(), arguments.count);
        let (len, operands) = (arguments.len_of(count), kind.operands(rank, size));
        let mut memory = Aligned::default();
        let (loaded, arrived, collective);
        if matches!(arguments.form, Form::Packed(_)) {
            require(suits_gathering(len, size))?;
            let only_sends = matches!(kind, Kind::Reduce { root } if root != rank);
            let first = memory.room(if only_sends { len } else { size * len });
            loaded = if only_sends { first } else { first.wrapping_add(rank * len) };
            arrived = Arrived { first, vectors: operands, count };
            let (input, output, blocks) = (loaded.into(), first.into(), Blocks::Equal(len));
            collective = match kind {
                Kind::Reduce { root } => Collective::Gather { root, input, len, output, blocks },
                _ => Collective::Allgather { input, output, blocks },
            };
        } else {
            loaded = memory.room(len);
            arrived = Arrived { first: loaded, vectors: operands.min(1), count };
            collective = kind.collective(Operands { input: loaded, output: loaded, len, operator: arguments.operator });
        }
        Self::attach(call, arguments, memory, loaded, arrived);
        // SAFETY: it reaches only the copy, which the request keeps.
        unsafe { call.run(&collective) }
    }

    /// Starts or plans a reduce-scatter.
    ///
    /// # Safety
    ///
    /// These are the `arguments` of `call`, and the `blocks` are its input as the operator takes that.
    pub(super) unsafe fn scatter(call: &mut Call<'_>, arguments: Arguments, blocks: &[Block]) -> Outcome {
        let (size, operator) = (call.size(), arguments.operator);
        let (input_len, own_len) = (arguments.len_of(arguments.count), blocks[call.rank()].len);
        let gathers = matches!(arguments.form, Form::Packed(_));
        let vectors = if gathers { size } else { 1 };
        let mut memory = Aligned::default();
        let loaded = memory.room(input_len + vectors * own_len);
        let first = loaded.wrapping_add(input_len);
        Self::attach(call, arguments, memory, loaded, Arrived { first, vectors, count: own_len / operator.size() });

        let received: Vec<_> = (0..size).map(|rank| Blocks::Equal(own_len).get(rank)).collect();
        let collective = if !gathers {
            Collective::ReduceScatter { input: loaded, blocks: Blocks::Varied(blocks), output: first, operator }
        } else if blocks.iter().all(|block| block.len == own_len) {
            let blocks = Blocks::Equal(own_len);
            Collective::Alltoall { input: loaded.into(), sent: blocks, output: first.into(), received: blocks }
        } else {
            let (sent, received) = (Blocks::Varied(blocks), Blocks::Varied(&received));
            Collective::Alltoall { input: loaded.into(), sent, output: first.into(), received }
        };
        // SAFETY: it reaches only the copy and the room after that, which the request keeps.
        unsafe { call.run(&collective) }
    }

    fn attach(call: &mut Call<'_>, arguments: Arguments, memory: Aligned, loaded: *mut u8, arrived: Arrived) {
        let holds = if let Form::Packed(host) = &arguments.form { host.holds() } else { [None, None] };
        call.keep().deferred = Some(Box::new(Self { arguments, _memory: memory, loaded, arrived, _holds: holds }));
    }

    /// Copies the input, before each run. It calls no MPI.
    ///
    /// # Safety
    ///
    /// The input is MPI's to read, and the collective is not running.
    pub(super) unsafe fn load(&mut self) {
        // SAFETY: the copy was made with room for all the input.
        unsafe { self.arguments.convert::<true>(self.arguments.input, 0, self.arguments.count, self.loaded) }
    }

    /// Combines what has arrived, and writes the output.
    ///
    /// # Safety
    ///
    /// The collective has ended well, the output is MPI's to write, and this is a thread of the program's in an MPI call.
    pub unsafe fn finish(&mut self) {
        let Arrived { first, vectors: vectors @ 1.., count: count @ 1.. } = self.arrived else { return };
        let len = self.arguments.len_of(count);
        let result = first.wrapping_add((vectors - 1) * len);
        // SAFETY: the vectors lie apart in the copy, and the output has room for the items of one.
        unsafe {
            // The host puts a result in place of its right operand, so going from the right copies nothing.
            for left in (0..vectors - 1).rev() {
                self.arguments.operator.apply(result, first.add(left * len), result, len);
            }
            self.arguments.convert::<false>(self.arguments.output, 0, count, result);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::suits_gathering;

    #[test]
    fn operands_are_gathered_only_where_a_tree_would_be_no_better() {
        for (len, ranks) in [(1 << 30, 2), (16 << 20, 4), (8 << 10, 8), (128, 128)] {
            assert!(suits_gathering(len, ranks), "{len} bytes on {ranks} ranks");
        }
        for (len, ranks) in [(32 << 20, 3), (64 << 10, 8), (1 << 10, 128), (8, 1000)] {
            assert!(!suits_gathering(len, ranks), "{len} bytes on {ranks} ranks");
        }
    }
}
