//! The variables that choose links, interfaces and ports.

use std::ops::RangeInclusive;
use std::path::Path;

use super::variable::{AUTO, Variable, or_auto};
use super::{HOST_TIMEOUT, Settings};
use crate::types::{InterfaceFilter, LinkKind};

pub(super) const VARIABLES: &[Variable<Settings>] = &[
    Variable {
        name: "HAWSER_LINKS",
        about: "The links allowed, best first",
        set: |settings, value| {
            let links = value.items().iter().map(|item| item.parse()).collect::<Result<Vec<_>, _>>()?;
            if !links.is_empty() {
                settings.set_links(&links);
            }
            Ok(())
        },
        show: |settings| LinkKind::list(settings.links.iter().copied()),
    },
    Variable {
        name: "HAWSER_INTERFACE",
        about: "The network interfaces to use, by name or by subnet",
        set: |settings, value| {
            let list = value.items().join(",");
            InterfaceFilter::parse_list(&list)?;
            settings.interface = Some(list).filter(|list| !list.is_empty() && list != AUTO);
            Ok(())
        },
        show: |settings| or_auto(settings.interface.as_ref()),
    },
    Variable {
        name: "HAWSER_PORTS",
        about: "The TCP ports to listen on, as first-last",
        set: |settings, value| {
            settings.ports = value.word()?.as_deref().map(port_range).transpose()?;
            Ok(())
        },
        show: |settings| or_auto(settings.ports.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end()))),
    },
    Variable {
        name: "HAWSER_SHM_DIR",
        about: "A folder that containers on one host share, so that shm reaches across them",
        set: |settings, value| {
            settings.shm_dir = match value.verbatim() {
                word if word.trim().eq_ignore_ascii_case("none") => None,
                path if Path::new(path).is_absolute() => Some(path.into()),
                _ => return Err("give an absolute path".into()),
            };
            Ok(())
        },
        show: |settings| settings.shm_dir.as_ref().map_or("none".into(), |path| path.display().to_string()),
    },
    Variable {
        name: "HAWSER_HOST_TIMEOUT",
        about: "The seconds after which a host that no path reaches is declared dead",
        set: |settings, value| {
            settings.host_timeout = value.seconds(6..=36_000)?.unwrap_or(HOST_TIMEOUT);
            Ok(())
        },
        show: |settings| settings.host_timeout.as_secs().to_string(),
    },
];

fn port_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("give a range of ports from 1 to 65535, such as 50000-50999".into()),
    }
}
