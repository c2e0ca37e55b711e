//! The dynamic symbols and relocations of loaded objects.

use std::ffi::{CStr, CString, c_int, c_void};
use std::{io, ptr, slice};

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym};

const DT_NULL: i64 = 0;
const DT_PLTRELSZ: i64 = 2;
const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const DT_RELACOUNT: i64 = 0x6fff_fff9;
const STB_WEAK: u8 = 2;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// A program or a library. Its methods read its memory, so it must stay loaded while they are used.
pub struct Object {
    /// Empty for the program.
    pub path: CString,
    pub base: usize,
    headers: Vec<Elf64_Phdr>,
}

/// An entry of an object's table of dynamic symbols.
pub struct Symbol<'a> {
    pub name: &'a [u8],
    /// Where the object defines it, or `None` for an import.
    pub address: Option<usize>,
    pub is_weak: bool,
    /// The address of the entry's value, which is relative to the object's base.
    pub value_at: usize,
}

/// Visits every object in the order of loading. None is unloaded meanwhile, and `visit` may not call the loader.
pub fn each(mut visit: impl FnMut(Object)) {
    unsafe extern "C" fn step(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid entry with that many headers, and `visit` is the reference below.
        unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()).to_vec();
            let object = Object { path: CStr::from_ptr(info.dlpi_name).into(), base: info.dlpi_addr as usize, headers };
            (*visit.cast::<&mut dyn FnMut(Object)>())(object);
        }
        0
    }
    let mut visit: &mut dyn FnMut(Object) = &mut visit;
    // SAFETY: `step` takes this argument, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visit).cast()) };
}

pub fn loaded() -> Vec<Object> {
    let mut objects = Vec::new();
    each(|object| objects.push(object));
    objects
}

impl Object {
    pub fn containing(address: usize) -> Option<Self> {
        loaded().into_iter().find(|object| object.contains(address))
    }

    /// This library.
    pub fn own() -> Option<Self> {
        static ANCHOR: u8 = 0;
        Self::containing(ptr::from_ref(&ANCHOR).addr())
    }

    pub fn file_name(&self) -> &[u8] {
        self.path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segment(libc::PT_LOAD, address).is_some()
    }

    /// Whether `text` is among the object's constants.
    pub fn holds_text(&self, text: &[u8]) -> bool {
        let is_constant = |header: &&Elf64_Phdr| header.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R;
        self.headers.iter().filter(|header| header.p_type == libc::PT_LOAD).filter(is_constant).any(|header| {
            let start = ptr::with_exposed_provenance(self.base.wrapping_add(header.p_vaddr as usize));
            // SAFETY: the segment is mapped and readable, and `text` has that length.
            !unsafe { libc::memmem(start, header.p_filesz as usize, text.as_ptr().cast(), text.len()) }.is_null()
        })
    }

    fn segment(&self, kind: u32, address: usize) -> Option<&Elf64_Phdr> {
        let offset = address.wrapping_sub(self.base) as u64;
        self.headers.iter().find(|header| header.p_type == kind && offset.wrapping_sub(header.p_vaddr) < header.p_memsz)
    }

    fn dynamic(&self, tag: i64) -> Option<usize> {
        let header = self.headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        let start = ptr::with_exposed_provenance::<Dynamic>(self.base.wrapping_add(header.p_vaddr as usize));
        // SAFETY: the dynamic section is mapped, and is read no further than the entry that ends it.
        let entries = (0..).map(|index| unsafe { &*start.add(index) });
        entries.take_while(|entry| entry.tag != DT_NULL).find(|entry| entry.tag == tag).map(|entry| entry.value)
    }

    /// Most loaders have added the base to such an entry, but not in every object.
    fn table<T>(&self, tag: i64) -> Option<*const T> {
        let value = self.dynamic(tag)?;
        Some(ptr::with_exposed_provenance(if self.contains(value) { value } else { self.base.wrapping_add(value) }))
    }

    /// Only a hash table tells how many symbols there are.
    fn symbol_count(&self) -> usize {
        // SAFETY: these are the layouts of the two tables, which are mapped. The last chain ends with an odd word.
        unsafe {
            if let Some(table) = self.table::<u32>(DT_HASH) {
                return *table.add(1) as usize;
            }
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else { return 0 };
            let [bucket_count, first_hashed, filter_words] = [0, 1, 2].map(|index| *table.add(index) as usize);
            let buckets = slice::from_raw_parts(table.add(4 + 2 * filter_words), bucket_count);
            let mut last = buckets.iter().copied().max().unwrap_or(0) as usize;
            if last < first_hashed {
                return first_hashed;
            }
            while *buckets.as_ptr_range().end.add(last - first_hashed) & 1 == 0 {
                last += 1;
            }
            last + 1
        }
    }

    /// Gives a function from an index to its symbol, for indexes that the object itself supplies.
    fn symbol_reader<'a>(&'a self) -> Option<impl Fn(usize) -> Symbol<'a>> {
        let (symbols, names) = (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<libc::c_char>(DT_STRTAB)?);
        // SAFETY: the index is within the table, and a symbol's name is a string within the other.
        Some(move |index| unsafe {
            let entry = symbols.add(index);
            let Elf64_Sym { st_name, st_info, st_shndx, st_value, .. } = *entry;
            Symbol {
                name: CStr::from_ptr(names.add(st_name as usize)).to_bytes(),
                address: (st_shndx != 0).then(|| self.base.wrapping_add(st_value as usize)),
                is_weak: st_info >> 4 == STB_WEAK,
                value_at: (&raw const (*entry).st_value).expose_provenance(),
            }
        })
    }

    pub fn symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.symbol_reader().into_iter().flat_map(|read| (0..self.symbol_count()).map(read))
    }

    /// It reads no other symbol's name, of which a large library has megabytes.
    pub fn imports(&self) -> impl Iterator<Item = Symbol<'_>> {
        let tables = self.table::<Elf64_Sym>(DT_SYMTAB).zip(self.symbol_reader());
        tables.into_iter().flat_map(|(symbols, read)| {
            // SAFETY: the table has that many symbols.
            (0..self.symbol_count()).filter(move |&index| unsafe { (*symbols.add(index)).st_shndx } == 0).map(read)
        })
    }

    fn relocations(&self, table: i64, size: i64) -> &[Elf64_Rela] {
        let Some((table, size)) = self.table::<Elf64_Rela>(table).zip(self.dynamic(size)) else { return &[] };
        // SAFETY: the table is mapped, and has that many bytes.
        unsafe { slice::from_raw_parts(table, size / size_of::<Elf64_Rela>()) }
    }

    /// Visits each word that the loader has bound to an address that `is_wanted`, with its symbol and that address.
    pub fn each_binding(&self, is_wanted: impl Fn(usize) -> bool, mut visit: impl FnMut(usize, Symbol<'_>, usize)) {
        let Some(read) = self.symbol_reader() else { return };
        let without_symbol = self.dynamic(DT_RELACOUNT).unwrap_or(0);
        let data = self.relocations(DT_RELA, DT_RELASZ).iter().skip(without_symbol);
        for relocation in data.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ)) {
            let (index, at) =
                ((relocation.r_info >> 32) as usize, self.base.wrapping_add(relocation.r_offset as usize));
            if index != 0 && at.is_multiple_of(size_of::<usize>()) {
                // SAFETY: a relocation's target is mapped, and an aligned word lies within one page.
                let bound = unsafe { ptr::with_exposed_provenance::<usize>(at).read_volatile() };
                if is_wanted(bound) {
                    visit(at, read(index), bound);
                }
            }
        }
    }

    /// Changes words of the object, even in pages that are read-only. Each patch is a word's address and its new value.
    ///
    /// # Safety
    ///
    /// The words are aligned, and whatever reads them can take the new values.
    pub unsafe fn patch(&self, patches: &[(usize, usize)]) -> io::Result<()> {
        // SAFETY: it only reads a constant.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let mut pages = patches.chunk_by(|(a, _), (b, _)| a / page_size == b / page_size);
        // SAFETY: each chunk lies in one page, and the caller vouches for its words.
        pages.try_for_each(|in_page| unsafe { self.patch_page(in_page, page_size) })
    }

    /// # Safety
    ///
    /// As for [`patch`](Self::patch), and all the words lie in one page.
    unsafe fn patch_page(&self, patches: &[(usize, usize)], page_size: usize) -> io::Result<()> {
        let Some(&(at, _)) = patches.first() else { return Ok(()) };
        let page = at - at % page_size;
        let flags = self.segment(libc::PT_LOAD, at).ok_or(io::ErrorKind::InvalidInput)?.p_flags;
        // The loader seals only those pages that end within this segment.
        let is_sealed = self.segment(libc::PT_GNU_RELRO, page + page_size - 1).is_some();
        let is_read_only = is_sealed || flags & libc::PF_W == 0;
        let usual = libc::PROT_READ | if flags & libc::PF_X == 0 { 0 } else { libc::PROT_EXEC };
        let protect = |protection| {
            // SAFETY: the page is the object's, and keeps every right that it had.
            let failed = is_read_only && unsafe { libc::mprotect(page as *mut c_void, page_size, protection) } != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        protect(usual | libc::PROT_WRITE)?;
        for &(at, value) in patches {
            // SAFETY: the page is writable now, and the caller vouches for the word.
            unsafe { ptr::with_exposed_provenance_mut::<usize>(at).write_volatile(value) };
        }
        protect(usual)
    }
}
