//! What the check found, and which of it stands out.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::echo::Speed;

/// A pair stands out if it is so many times slower than the usual.
const SLOW: f64 = 2.0;
const FAULTS_SHOWN: usize = 16;

#[derive(Default)]
pub struct Report {
    pub size: usize,
    pub hosts: Vec<String>,
    pub pairs: BTreeMap<(usize, usize), Pair>,
    /// By host, and by the RDMA port that its ranks prefer and why.
    pub ports: BTreeMap<(usize, String), PortChoice>,
    pub faults: Vec<String>,
}

/// The ranks of a host that prefer one port for one reason.
#[derive(Default)]
pub struct PortChoice {
    pub ranks: Vec<usize>,
    /// How many of their connections each port carries. One that does not reach a peer leaves it to another.
    pub connections: BTreeMap<String, usize>,
}

/// The connections between the ranks of two hosts, or within one.
#[derive(Default)]
pub struct Pair {
    pub links: Vec<String>,
    pub unconnected: usize,
    pub speed: Option<Speed>,
}

/// What most pairs of a kind are like: those within a host, or those between two.
struct Usual<'r> {
    links: Option<&'r [String]>,
    latency: Option<f64>,
    bandwidth: Option<f64>,
}

impl Report {
    pub fn is_healthy(&self) -> bool {
        self.faults.is_empty()
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let usual = [false, true].map(|is_within| self.usual(is_within));
        let remark = |(first, second), pair: &Pair| pair.remark(&usual[usize::from(first == second)]);
        let width = self.hosts.iter().map(String::len).fold("host".len(), usize::max);
        let mut row = |[first, second, link, latency, bandwidth, remark]: [&str; 6]| {
            let line = format!("{first:<width$}  {second:<width$}  {link:<9}{latency:>12}{bandwidth:>18}  {remark}");
            writeln!(out, "{}", line.trim_end())
        };
        row(["host", "host", "link", "latency (us)", "bandwidth (MB/s)", ""])?;
        for (&hosts, pair) in &self.pairs {
            let links = if pair.links.is_empty() { "none".into() } else { pair.links.join("+") };
            let latency = pair.latency().map_or("-".into(), |latency| format!("{:.2}", latency * 1e6));
            let bandwidth = pair.bandwidth().map_or("-".into(), |bandwidth| format!("{bandwidth:.0}"));
            let remark = remark(hosts, pair).unwrap_or_default();
            row([&self.hosts[hosts.0], &self.hosts[hosts.1], &links, &latency, &bandwidth, &remark])?;
        }

        writeln!(out)?;
        self.print_ports(out)?;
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

    fn print_ports(&self, out: &mut impl Write) -> io::Result<()> {
        for ((host, port), PortChoice { ranks, connections }) in &self.ports {
            let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
            let ranks: Vec<_> = ranks.iter().map(usize::to_string).collect();
            writeln!(out, "{}, {noun} {}: {port}", self.hosts[*host], ranks.join(","))?;
            let carried: Vec<_> = connections.iter().map(|(port, count)| format!("{count} on {port}")).collect();
            writeln!(
                out,
                "  connections: {}",
                if carried.is_empty() { "none on verbs".into() } else { carried.join(", ") }
            )?;
        }
        if self.ports.is_empty() { Ok(()) } else { writeln!(out) }
    }

    fn pairs_of(&self, host: usize, is_within: bool) -> impl Iterator<Item = ((usize, usize), &Pair)> {
        let others = (0..self.hosts.len()).filter(move |other| (*other == host) == is_within);
        let keys = others.map(move |other| (host.min(other), host.max(other)));
        keys.filter_map(|hosts| Some((hosts, self.pairs.get(&hosts)?)))
    }

    /// Each speed is a median over hosts rather than pairs, since one bad host of three spoils most pairs.
    fn usual(&self, is_within: bool) -> Usual<'_> {
        let pairs_of = |host| self.pairs_of(host, is_within).map(|(_, pair)| pair);
        let mut counts = BTreeMap::<&[String], usize>::new();
        for pair in (0..self.hosts.len()).flat_map(pairs_of).filter(|pair| !pair.links.is_empty()) {
            *counts.entry(&pair.links).or_default() += 1;
        }
        let over_hosts = |figure: fn(&Pair) -> Option<f64>, better: fn(&f64, &f64) -> Ordering| {
            let of_host = |host| median(pairs_of(host).filter_map(figure), better);
            median((0..self.hosts.len()).filter_map(of_host), better)
        };
        Usual {
            links: counts.into_iter().max_by_key(|(_, count)| *count).map(|(links, _)| links),
            latency: over_hosts(Pair::latency, f64::total_cmp),
            bandwidth: over_hosts(Pair::bandwidth, |left, right| right.total_cmp(left)),
        }
    }
}

impl Pair {
    /// In seconds.
    fn latency(&self) -> Option<f64> {
        self.speed.map(|speed| speed.latency.as_secs_f64())
    }

    fn bandwidth(&self) -> Option<f64> {
        self.speed.map(|speed| speed.bandwidth)
    }

    fn remark(&self, usual: &Usual<'_>) -> Option<String> {
        let delay = self.latency().zip(usual.latency).map(|(latency, usual)| latency / usual);
        let shortfall = self.bandwidth().zip(usual.bandwidth).map(|(bandwidth, usual)| usual / bandwidth);
        match (delay, shortfall, usual.links) {
            _ if self.unconnected > 0 => Some(format!("FAILED: pairs of ranks not connected: {}", self.unconnected)),
            (None, ..) => Some("FAILED: no answer".into()),
            (Some(delay @ SLOW..), ..) => Some(format!("SLOW: {delay:.1} times the usual latency")),
            (_, Some(shortfall @ SLOW..), _) => Some(format!("SLOW: {:.0}% of the usual bandwidth", 100.0 / shortfall)),
            (.., Some(links)) if links != self.links => Some(format!("ODD: the usual link is {}", links.join("+"))),
            _ => None,
        }
    }
}

/// Of an even number, the one that `order` puts first.
fn median(figures: impl Iterator<Item = f64>, order: fn(&f64, &f64) -> Ordering) -> Option<f64> {
    let mut sorted: Vec<_> = figures.collect();
    sorted.sort_by(order);
    sorted.get(sorted.len().saturating_sub(1) / 2).copied()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const USUAL: Speed = Speed { latency: Duration::from_micros(2), bandwidth: 12_000.0 };

    /// The text for `count` hosts, where pairs with the second are as given, and the others are as usual on verbs.
    fn with_bad_host(count: usize, link: &str, speed: Speed) -> String {
        let mut report = Report { hosts: (0..count).map(|host| format!("n{host}")).collect(), ..Report::default() };
        for hosts in (0..count).flat_map(|first| (first + 1..count).map(move |second| (first, second))) {
            let (link, speed) = if hosts.0 == 1 || hosts.1 == 1 { (link, speed) } else { ("verbs", USUAL) };
            report.pairs.insert(hosts, Pair { links: vec![link.into()], unconnected: 0, speed: Some(speed) });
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
            let late = Speed { latency: 5 * USUAL.latency, ..USUAL };
            for (speed, remark) in [(late, "SLOW: 5.0 times"), (Speed { bandwidth: 3000.0, ..USUAL }, "SLOW: 25% of")] {
                let text = with_bad_host(count, "verbs", speed);
                assert_eq!((outstanding(&text), text.matches(remark).count()), (vec!["n1"], count - 1), "{text}");
            }
        }
    }

    #[test]
    fn so_does_one_on_another_link_but_not_one_like_the_others() {
        assert_eq!(outstanding(&with_bad_host(5, "tcp", USUAL)), ["n1"]);
        assert!(
            outstanding(&with_bad_host(5, "verbs", Speed { latency: Duration::from_micros(3), bandwidth: 9000.0 }))
                .is_empty()
        );
    }
}
