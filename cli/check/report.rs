//! What the check found, and which of it stands out.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

/// A latency of so many times the usual stands out.
const SLOW: f64 = 2.0;
const FAULTS_SHOWN: usize = 16;

#[derive(Default)]
pub struct Report {
    pub size: usize,
    pub hosts: Vec<String>,
    pub pairs: BTreeMap<(usize, usize), Pair>,
    pub faults: Vec<String>,
}

/// The connections between the ranks of two hosts, or within one.
#[derive(Default)]
pub struct Pair {
    pub links: Vec<String>,
    pub unconnected: usize,
    pub latency: Option<Duration>,
}

/// What most pairs of a kind are like: those within a host, or those between two.
struct Usual<'r> {
    links: Option<&'r [String]>,
    latency: Option<Duration>,
}

impl Report {
    pub fn is_healthy(&self) -> bool {
        self.faults.is_empty()
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let usual = [false, true].map(|is_within| self.usual(is_within));
        let remark = |(first, second), pair: &Pair| pair.remark(&usual[usize::from(first == second)]);
        let width = self.hosts.iter().map(String::len).fold("host".len(), usize::max);
        let mut row = |[first, second, link, latency, remark]: [&str; 5]| {
            let line = format!("{first:<width$}  {second:<width$}  {link:<9}{latency:>12}  {remark}");
            writeln!(out, "{}", line.trim_end())
        };
        row(["host", "host", "link", "latency (us)", ""])?;
        for (&hosts, pair) in &self.pairs {
            let links = if pair.links.is_empty() { "none".into() } else { pair.links.join("+") };
            let latency = pair.latency.map_or("-".into(), |latency| format!("{:.2}", latency.as_secs_f64() * 1e6));
            let remark = remark(hosts, pair).unwrap_or_default();
            row([&self.hosts[hosts.0], &self.hosts[hosts.1], &links, &latency, &remark])?;
        }

        writeln!(out)?;
        for (host, name) in self.hosts.iter().enumerate() {
            let odd = self.pairs_of(host, false).filter(|(hosts, pair)| remark(*hosts, pair).is_some()).count();
            let others = self.hosts.len() - 1;
            if others > 1 && 2 * odd > others {
                writeln!(out, "{name} stands out, with {odd} of the {others} other hosts")?;
            }
        }
        self.faults.iter().take(FAULTS_SHOWN).try_for_each(|fault| writeln!(out, "{fault}"))?;
        if self.faults.len() > FAULTS_SHOWN {
            writeln!(out, "and {} more faults", self.faults.len() - FAULTS_SHOWN)?;
        }
        if self.is_healthy() {
            let hosts = if self.hosts.len() == 1 { "one host".into() } else { format!("{} hosts", self.hosts.len()) };
            writeln!(out, "Every pair of {} ranks on {hosts} is connected", self.size)?;
        }
        Ok(())
    }

    fn pairs_of(&self, host: usize, is_within: bool) -> impl Iterator<Item = ((usize, usize), &Pair)> {
        let others = (0..self.hosts.len()).filter(move |other| (*other == host) == is_within);
        let keys = others.map(move |other| (host.min(other), host.max(other)));
        keys.filter_map(|hosts| Some((hosts, self.pairs.get(&hosts)?)))
    }

    /// The latency is a median over hosts rather than pairs, since one bad host of three spoils most pairs.
    fn usual(&self, is_within: bool) -> Usual<'_> {
        let pairs_of = |host| self.pairs_of(host, is_within).map(|(_, pair)| pair);
        let mut counts = BTreeMap::<&[String], usize>::new();
        for pair in (0..self.hosts.len()).flat_map(pairs_of).filter(|pair| !pair.links.is_empty()) {
            *counts.entry(&pair.links).or_default() += 1;
        }
        let median_of = |host| median(pairs_of(host).filter_map(|pair| pair.latency));
        Usual {
            links: counts.into_iter().max_by_key(|(_, count)| *count).map(|(links, _)| links),
            latency: median((0..self.hosts.len()).filter_map(median_of)),
        }
    }
}

impl Pair {
    fn remark(&self, usual: &Usual<'_>) -> Option<String> {
        let ratio = self.latency.zip(usual.latency).map(|(latency, usual)| latency.div_duration_f64(usual));
        match (ratio, usual.links) {
            _ if self.unconnected > 0 => Some(format!("FAILED: pairs of ranks not connected: {}", self.unconnected)),
            (None, _) => Some("FAILED: no answer".into()),
            (Some(ratio @ SLOW..), _) => Some(format!("SLOW: {ratio:.1} times the usual")),
            (_, Some(links)) if links != self.links => Some(format!("ODD: the usual link is {}", links.join("+"))),
            _ => None,
        }
    }
}

/// The lower one, of an even number.
fn median(latencies: impl Iterator<Item = Duration>) -> Option<Duration> {
    let mut sorted: Vec<_> = latencies.collect();
    sorted.sort();
    sorted.get(sorted.len().saturating_sub(1) / 2).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text for `count` hosts, where pairs with the second are as given, and the others take 2 µs on verbs.
    fn with_bad_host(count: usize, link: &str, microseconds: u64) -> String {
        let mut report = Report { hosts: (0..count).map(|host| format!("n{host}")).collect(), ..Report::default() };
        for hosts in (0..count).flat_map(|first| (first + 1..count).map(move |second| (first, second))) {
            let (link, latency) = if hosts.0 == 1 || hosts.1 == 1 { (link, microseconds) } else { ("verbs", 2) };
            let latency = Some(Duration::from_micros(latency));
            report.pairs.insert(hosts, Pair { links: vec![link.into()], unconnected: 0, latency });
        }
        let mut text = Vec::new();
        report.print(&mut text).unwrap();
        String::from_utf8(text).unwrap()
    }

    fn outstanding(text: &str) -> Vec<&str> {
        text.lines().filter_map(|line| Some(line.split_once(" stands out")?.0)).collect()
    }

    #[test]
    fn a_slow_host_alone_stands_out() {
        for count in [3, 4, 9] {
            let text = with_bad_host(count, "verbs", 10);
            assert_eq!((outstanding(&text), text.matches("SLOW: 5.0").count()), (vec!["n1"], count - 1), "{text}");
        }
    }

    #[test]
    fn so_does_one_on_another_link_but_not_one_like_the_others() {
        assert_eq!(outstanding(&with_bad_host(5, "tcp", 2)), ["n1"]);
        assert!(outstanding(&with_bad_host(5, "verbs", 3)).is_empty());
    }
}
