//! Functions, files and lines for return addresses, from binutils' `addr2line`.
//!
//! The ranks of other hosts are taken to run the same files.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::process::{Command, Stdio};

use hawser_diagnosis::{Frame, Snapshot};

/// A Rust program has Hawser linked in, so only these tell its own frames: the starts of names, and parts of paths.
const NOT_THE_PROGRAMS: [&str; 6] = ["dapl_core::", "hawser_transport::", "std::", "core::", "__rust", "_start"];
const NOT_THE_PROGRAMS_FILES: [&str; 4] = ["dapl-core/src/", "transport/src/api/", "transport/src/raw/", "/rustc/"];

/// What each address has turned out to be: one frame, or several where functions were inlined.
#[derive(Default)]
pub struct Symbols(BTreeMap<Frame, Vec<Frame>>);

impl Symbols {
    /// A frame stays an address if its file has no symbols, or this host has no `addr2line`.
    pub fn add_to(&mut self, mut snapshot: Snapshot) -> Snapshot {
        let mut unknown = BTreeMap::<&str, BTreeSet<&Frame>>::new();
        for rank in &snapshot.ranks {
            let frames = rank.waits.iter().flat_map(|wait| &wait.stack).chain(&rank.finalized_in);
            for frame in frames.filter(|frame| !self.0.contains_key(frame)) {
                unknown.entry(&frame.object).or_default().insert(frame);
            }
        }
        for (object, frames) in unknown {
            let text = run_addr2line(object, &frames).unwrap_or_default();
            let mut answers = text.split("\n0x");
            for frame in frames {
                self.0.insert(frame.clone(), parse(frame, answers.next().unwrap_or_default()));
            }
        }
        for rank in &mut snapshot.ranks {
            for wait in &mut rank.waits {
                wait.stack = wait.stack.iter().flat_map(|frame| &self.0[frame]).filter(is_programs).cloned().collect();
            }
            rank.finalized_in = rank.finalized_in.as_ref().and_then(|frame| self.0[frame].first().cloned());
        }
        snapshot
    }
}

fn run_addr2line(object: &str, frames: &BTreeSet<&Frame>) -> Option<String> {
    let mut command = Command::new("addr2line");
    command.args(["--addresses", "--functions", "--inlines", "--demangle", "--exe", object]);
    // A return address is that of the instruction after the call.
    command.args(frames.iter().map(|frame| format!("{:#x}", frame.address.saturating_sub(1))));
    // A rank's environment would preload Hawser.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let text = child.stdout.take().map(io::read_to_string);
    // The program may reap its children itself.
    let _ = child.wait();
    text?.ok()
}

/// `answer` is a line with the address, and then two for each function: its name, and `file:line`.
fn parse(frame: &Frame, answer: &str) -> Vec<Frame> {
    let known = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty() && text != "??");
    let lines: Vec<_> = answer.lines().skip(1).collect();
    let mut frames = Vec::new();
    for [function, place] in lines.as_chunks().0 {
        let (file, rest) = place.rsplit_once(':').unwrap_or_default();
        let line = rest.split(' ').next().and_then(|line| line.parse().ok()).filter(|&line| line > 0);
        frames.push(Frame {
            function: known(function).map(demangle_fortran),
            file: known(file),
            line,
            ..frame.clone()
        });
    }
    if frames.is_empty() { vec![frame.clone()] } else { frames }
}

/// gfortran names a module's procedure `__module_MOD_procedure`.
fn demangle_fortran(name: String) -> String {
    let parts = name.strip_prefix("__").and_then(|rest| rest.split_once("_MOD_"));
    parts.map_or_else(|| name.clone(), |(module, procedure)| format!("{module}::{procedure}"))
}

fn is_programs(frame: &&Frame) -> bool {
    let function = frame.function.as_deref().unwrap_or_default().trim_start_matches('<');
    let file = frame.file.as_deref().unwrap_or_default();
    !NOT_THE_PROGRAMS.iter().any(|start| function.starts_with(start))
        && !NOT_THE_PROGRAMS_FILES.iter().any(|part| file.contains(part))
}

#[test]
fn inlined_functions_and_missing_symbols_are_read() {
    let frame = Frame { object: "/bin/solver".into(), address: 0x10, ..Frame::default() };
    let shown = |answer| parse(&frame, answer).iter().map(Frame::to_string).collect::<Vec<_>>();
    let inlined = "0x0f\nexchange\n/a:b/halo.c:31 (discriminator 2)\nmain\n/src/solver.c:7";
    assert_eq!(shown(inlined), ["exchange (halo.c:31)", "main (solver.c:7)"]);
    assert_eq!(shown("0x0f\n__halo_MOD_exchange\n??:?"), ["halo::exchange (solver)"]);
    assert_eq!([shown("0x0f\n??\n??:0"), shown("")], [["solver+0x10"]; 2]);
}
