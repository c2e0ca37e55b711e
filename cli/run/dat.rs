//! Points libdat2 at lines that name this tree's library where it now lies.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

use super::Variables;
use crate::provider::Provider;

const OVERRIDE: &str = "DAT_OVERRIDE";
/// What stands before and after the tree's place in a line of `dat.conf`.
const BEFORE: &[u8] = b" default \"";
const AFTER: &[u8] = b"/lib/libhawser.so.0\"";

/// A file that the user has named stays. Most jobs use no DAT, so one for which there is no file still runs.
pub fn arrange(variables: &mut Variables, provider: &Provider) {
    let file = match env::var_os(OVERRIDE).filter(|file| !file.is_empty()) {
        Some(users) => Ok(users),
        None => fitting_file(provider.directory().ancestors().nth(2).unwrap_or(Path::new("/"))).map(OsString::from),
    };
    match file {
        Ok(file) => _ = variables.insert(OVERRIDE, file),
        Err(error) if error.kind() == io::ErrorKind::NotFound => tracing::debug!("this tree has no dat.conf: {error}"),
        Err(error) => {
            tracing::warn!("DAT programs will not find Hawser, as no dat.conf could be fitted to it: {error}")
        }
    }
}

/// The installed file or, if the tree has moved, a copy that other hosts are likely to see too.
fn fitting_file(prefix: &Path) -> io::Result<PathBuf> {
    let folder = prefix.join("etc/hawser");
    let installed = fs::read(folder.join("dat.conf"))?;
    let fitted: Vec<_> =
        installed.split_inclusive(|byte| *byte == b'\n').flat_map(|line| refit(line, prefix)).collect();
    if fitted == installed {
        return Ok(folder.join("dat.conf"));
    }
    let mut hasher = DefaultHasher::new();
    fitted.hash(&mut hasher);
    let name = format!("dat-{:016x}.conf", hasher.finish());
    keep(&folder, &name, &fitted).or_else(|error| {
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
        keep(&cache.ok_or(error)?.join("hawser"), &name, &fitted)
    })
}

/// Another job may be reading the file, so it appears whole.
fn keep(folder: &Path, name: &str, contents: &[u8]) -> io::Result<PathBuf> {
    let (file, draft) = (folder.join(name), folder.join(format!(".{name}.{}", process::id())));
    if !fs::read(&file).is_ok_and(|present| present == contents) {
        fs::create_dir_all(folder)?;
        fs::write(&draft, contents)?;
        fs::rename(draft, &file)?;
    }
    Ok(file)
}

fn refit(line: &[u8], prefix: &Path) -> Vec<u8> {
    let find = |wanted: &[u8]| line.windows(wanted.len()).position(|window| window == wanted);
    let (Some(start), Some(end)) = (find(BEFORE), find(AFTER)) else { return line.to_vec() };
    let place = prefix.as_os_str().as_encoded_bytes().iter();
    let escaped = place.flat_map(|&byte| b"\"\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]));
    [&line[..start], BEFORE, &escaped.collect::<Vec<_>>(), &line[end..]].concat()
}

#[test]
fn only_the_place_of_hawsers_library_changes() {
    let refit = |line: &str| String::from_utf8(refit(line.as_bytes(), Path::new(r#"/a "b"\c"#))).expect("text");
    assert_eq!(
        refit(r#"ofa-v2-ib0 u2.0 nonthreadsafe default "/old/lib/libhawser.so.0" hawser.0.1 "cma ib0" """#),
        r#"ofa-v2-ib0 u2.0 nonthreadsafe default "/a \"b\"\\c/lib/libhawser.so.0" hawser.0.1 "cma ib0" """#
    );
    let other = r#"ofa-v2-ib1 u2.0 nonthreadsafe default "libdaplofa.so.2" dapl.2.0 "ib1 0" """#;
    assert_eq!(refit(other), other);
}
