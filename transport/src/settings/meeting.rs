//! The value of `HAWSER_MEET`.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;

/// Where the ranks of a job meet, when no launcher introduces them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MeetingPlace {
    /// A folder that they all see.
    Folder(PathBuf),
    /// The name or IP address of rank 0's host, and a TCP port for it to listen on.
    Host(String, u16),
}

impl MeetingPlace {
    pub(super) fn parse(text: &str) -> Result<Option<Self>, String> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("auto") {
            return Ok(None);
        }
        if text.contains('/') && !text.contains("://") {
            return Ok(Some(Self::Folder(text.into())));
        }
        let problem = "give a folder, such as /shared/job or ./job, or a host and a port, such as node0:7000";
        Self::host(text).map(Some).ok_or(problem.into())
    }

    fn host(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let port = port.trim().parse().ok().filter(|port| *port != 0)?;
        let host = host.trim();
        let host = match host.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']').filter(|ip| ip.parse::<Ipv6Addr>().is_ok())?,
            None if host.is_empty() || host.contains([':', ' ', ',']) => return None,
            None => host,
        };
        Some(Self::Host(host.to_lowercase(), port))
    }
}

impl fmt::Display for MeetingPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Host(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

#[test]
fn a_place_is_read_as_people_type_it() {
    for (typed, shown) in [(" Node0 : 70 ", "node0:70"), ("[::1]:70", "[::1]:70"), ("/Jobs/a:1, b", "/Jobs/a:1, b")] {
        assert_eq!(MeetingPlace::parse(typed).unwrap().unwrap().to_string(), shown);
    }
    for typed in ["node0", "node0:0", "node0:70000", ":70", "::1:70", "[node0]:70", "tcp://node0:70"] {
        assert!(MeetingPlace::parse(typed).is_err(), "{typed}");
    }
}
