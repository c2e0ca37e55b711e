//! What is mapped where in this process.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::{iter, mem, str};

use linux_raw_sys::general::{procmap_query, procmap_query_flags};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

use crate::os::fork::CloseOnFork;

const PROCMAP_QUERY: Opcode = opcode::read_write::<procmap_query>(b'f', 17);
/// The kernel formats only as much of the list as is read, and the heap and the newest mappings come first.
const READ_SIZE: usize = 1024;

pub(super) struct Maps {
    /// Locked because it has one position.
    file: Mutex<CloseOnFork<File>>,
}

struct Mapping {
    range: Range<usize>,
    /// Other pages can change with no event here: through a file, or in another process.
    is_private_anonymous: bool,
}

impl Maps {
    pub fn open() -> io::Result<Self> {
        Ok(Self { file: Mutex::new(CloseOnFork::open(|| File::open("/proc/self/maps"))?) })
    }

    /// The extent of the mappings that hold `pages`, if all are private and anonymous.
    pub fn private_anonymous_around(&self, pages: &Range<usize>) -> Option<Range<usize>> {
        let file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        match query(&file, pages.start) {
            Ok(first) => extent(iter::successors(Some(first), |last| query(&file, last.range.end).ok()), pages),
            Err(Errno::NOENT) => None,
            Err(_) => extent(list(&file), pages),
        }
    }

    pub fn all_private_anonymous(&self) -> Vec<Range<usize>> {
        let file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        list(&file).filter(|mapping| mapping.is_private_anonymous).map(|mapping| mapping.range).collect()
    }
}

fn extent(mappings: impl Iterator<Item = Mapping>, pages: &Range<usize>) -> Option<Range<usize>> {
    let mut extent = pages.start..pages.start;
    for mapping in mappings.filter(|mapping| mapping.range.end > pages.start) {
        if !mapping.is_private_anonymous || mapping.range.start > extent.end {
            return None;
        }
        extent = extent.start.min(mapping.range.start)..mapping.range.end;
        if extent.end >= pages.end {
            return Some(extent);
        }
    }
    None
}

/// The mapping at `address`. Linux answers this from 6.11 on.
fn query(file: &File, address: usize) -> Result<Mapping, Errno> {
    // SAFETY: `procmap_query` holds only integers.
    let zero: procmap_query = unsafe { mem::zeroed() };
    let mut query = procmap_query { size: size_of::<procmap_query>() as u64, query_addr: address as u64, ..zero };
    // SAFETY: `PROCMAP_QUERY` takes a `procmap_query`, and this one names no buffer to fill.
    unsafe { ioctl(file, Updater::<PROCMAP_QUERY, _>::new(&mut query)) }?;
    let is_shared = query.vma_flags & procmap_query_flags::PROCMAP_QUERY_VMA_SHARED as u64 != 0;
    let has_file = (query.dev_major, query.dev_minor, query.inode) != (0, 0, 0);
    Ok(Mapping {
        range: query.vma_start as usize..query.vma_end as usize,
        is_private_anonymous: !is_shared && !has_file,
    })
}

/// Every mapping, lowest first. An error ends the list.
fn list(mut file: &File) -> impl Iterator<Item = Mapping> {
    let lines = file.rewind().map(|()| BufReader::with_capacity(READ_SIZE, file).split(b'\n'));
    lines.into_iter().flatten().map_while(|line| parse(&line.ok()?))
}

/// Reads `start-end permissions offset device inode`, and leaves the name, which need not be text.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    let (permissions, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
    Some(Mapping { range, is_private_anonymous: permissions.ends_with(b"p") && device == b"00:00" && inode == b"0" })
}
