//! What an operation does, and the program's buffers that it does it with.

use std::slice;

use super::piece::Piece;
use super::update::Update;
use crate::mpi::datatype::Data;

/// The bytes that are staged on the stack.
const SHORT: usize = 64;

/// Its buffers have every piece's bytes, and are Hawser's until it is complete. Those that it does not use are empty.
pub struct Action {
    pub update: Update,
    pub is_atomic: bool,
    pub operand: Data,
    pub compare: Data,
    pub result: Data,
}

impl Action {
    pub const NOTHING: Self = Self {
        update: Update::Keep,
        is_atomic: false,
        operand: Data::EMPTY,
        compare: Data::EMPTY,
        result: Data::EMPTY,
    };

    #[inline(always)]
    pub fn fetches(&self) -> bool {
        self.result.len() > 0
    }

    /// The first byte of its buffer, if it has just one and that is one run.
    #[inline(always)]
    pub fn sole_buffer(&self) -> Option<*mut u8> {
        match (self.update, self.fetches()) {
            (Update::Keep, _) => self.result.as_contiguous(),
            (_, false) => self.operand.as_contiguous(),
            (_, true) => None,
        }
    }

    /// Fills `input`, which is as long as the update needs for the piece.
    #[inline(always)]
    pub fn pack_input(&self, piece: Piece<'_>, input: &mut [u8]) {
        let (operand, compare) = input.split_at_mut(piece.len.min(input.len()));
        for (data, part) in [(&self.operand, operand), (&self.compare, compare)] {
            if !part.is_empty() {
                // SAFETY: the data has the piece's bytes, and the part has room for them.
                unsafe { data.pack(piece.offset, part.as_mut_ptr(), part.len()) };
            }
        }
    }

    /// Gives the program what the piece has fetched.
    #[inline(always)]
    pub fn unpack_output(&self, piece: Piece<'_>, output: &[u8]) {
        // SAFETY: the result has the piece's bytes.
        unsafe { self.result.unpack(piece.offset, output[..piece.len].as_ptr(), piece.len) };
    }

    /// Shows `work` the `prefix`, and after it the piece's input.
    #[inline(always)]
    pub fn with_input<T>(&self, prefix: &[u8], piece: Piece<'_>, work: impl FnOnce(&[u8]) -> T) -> T {
        let inputs = self.update.inputs();
        if let (1, [], Some(operand)) = (inputs, prefix, self.operand.as_contiguous()) {
            // SAFETY: the operand has the piece's bytes. A result that shares them is written only after `work`.
            return work(unsafe { slice::from_raw_parts(operand.add(piece.offset), piece.len) });
        }
        staged(prefix.len() + inputs * piece.len, |bytes| {
            let (start, rest) = bytes.split_at_mut(prefix.len());
            start.copy_from_slice(prefix);
            self.pack_input(piece, rest);
            work(bytes)
        })
    }

    /// Has `work` fill the piece's output, which is empty unless the action fetches.
    #[inline(always)]
    pub fn with_output<E>(&self, piece: Piece<'_>, work: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<(), E> {
        staged(if self.fetches() { piece.len } else { 0 }, |output| {
            work(output)?;
            if self.fetches() {
                self.unpack_output(piece, output);
            }
            Ok(())
        })
    }
}

/// Lends `work` so many bytes.
#[inline(always)]
pub fn staged<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let (mut short, mut long) = ([0; SHORT], Vec::new());
    work(short.get_mut(..len).unwrap_or_else(|| {
        long = vec![0; len];
        &mut long
    }))
}
