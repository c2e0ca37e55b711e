//! Rank 0's part: it gathers every rank's findings, and has each pair of hosts measured.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::echo::PATIENCE;
use super::member::{Findings, Member, Note};
use super::report::{Pair, Report};
use super::rounds;
use crate::error::Error;
use crate::progress;

/// The ranks that have been heard from.
struct Survey {
    findings: BTreeMap<usize, Findings>,
    /// The ranks of each host.
    hosts: Vec<Vec<usize>>,
    /// Ranks that have stopped answering, and are not waited for again.
    silent: BTreeSet<usize>,
    report: Report,
}

pub fn conduct(member: &mut Member<'_>, own: Findings, patience: Duration) -> Result<Report, Error> {
    let mut survey = Survey::new(member.job.size(), gather(member, own, patience + PATIENCE)?);
    for rank in (0..member.job.size()).filter(|rank| !survey.findings.contains_key(rank)) {
        let cause = member.failure_of(rank).unwrap_or("it is stopped, or its host is silent".into());
        survey.report.faults.push(format!("rank {rank} did not report: {cause}"));
    }
    survey.tally_connections();
    survey.tally_ports();
    let bar = progress::bar("Measuring", survey.hosts.len());
    for round in 0..survey.hosts.len() {
        survey.measure(member, round)?;
        bar.inc(1);
    }
    Ok(survey.report)
}

fn gather(member: &mut Member<'_>, own: Findings, patience: Duration) -> Result<BTreeMap<usize, Findings>, Error> {
    let mut awaited: BTreeSet<_> = own.links.values().flatten().copied().collect();
    let (start, bar) = (Instant::now(), progress::bar("Hearing from the ranks", awaited.len()));
    let mut all = BTreeMap::from([(0, own)]);
    while !awaited.is_empty() && start.elapsed() < patience {
        match member.listen()? {
            Some(Note::Connected(rank, findings)) if awaited.remove(&rank) => {
                all.insert(rank, findings);
                bar.inc(1);
            }
            _ => awaited.retain(|rank| member.failure_of(*rank).is_none()),
        }
    }
    Ok(all)
}

impl Survey {
    fn new(size: usize, findings: BTreeMap<usize, Findings>) -> Self {
        let (mut numbers, mut hosts) = (HashMap::new(), Vec::<Vec<usize>>::new());
        for (&rank, Findings { host, .. }) in &findings {
            let number = *numbers.entry(host).or_insert(hosts.len());
            hosts.resize(numbers.len(), Vec::new());
            hosts[number].push(rank);
        }
        let name_of = |ranks: &Vec<usize>| &findings[&ranks[0]].host.name;
        let label = |ranks: &Vec<usize>| match hosts.iter().filter(|other| name_of(other) == name_of(ranks)).count() {
            1 => name_of(ranks).clone(),
            _ => format!("{}/rank{}", name_of(ranks), ranks[0]),
        };
        let report = Report { size, hosts: hosts.iter().map(label).collect(), ..Report::default() };
        Self { findings, hosts, silent: BTreeSet::new(), report }
    }

    fn link(&self, from: usize, to: usize) -> Option<&String> {
        let mut links = self.findings[&from].links.iter();
        links.find_map(|(link, ranks)| ranks.binary_search(&to).is_ok().then_some(link))
    }

    /// Each pair of ranks on two hosts, and its link if both say that they are connected.
    fn connections(&self, (first, second): (usize, usize)) -> impl Iterator<Item = (usize, usize, Option<&String>)> {
        let all = self.hosts[first].iter().flat_map(move |&from| self.hosts[second].iter().map(move |&to| (from, to)));
        let once = all.filter(move |(from, to)| first != second || from < to);
        once.map(|(from, to)| (from, to, self.link(to, from).and(self.link(from, to))))
    }

    fn tally_connections(&mut self) {
        let count = self.hosts.len();
        for hosts in (0..count).flat_map(|first| (first..count).map(move |second| (first, second))) {
            let mut pair = Pair::default();
            for (_, _, link) in self.connections(hosts) {
                match link {
                    Some(link) if pair.links.contains(link) => {}
                    Some(link) => pair.links.push(link.clone()),
                    None => pair.unconnected += 1,
                }
            }
            if !pair.links.is_empty() || pair.unconnected > 0 {
                self.report.pairs.insert(hosts, pair);
            }
        }
        for (rank, Findings { host, failure, .. }) in &self.findings {
            let fault = |(other, cause): &_| format!("rank {rank} on {} cannot reach rank {other}: {cause}", host.name);
            self.report.faults.extend(failure.as_ref().map(fault));
        }
    }

    fn tally_ports(&mut self) {
        for (host, ranks) in self.hosts.iter().enumerate() {
            for &rank in ranks {
                let Findings { port: Some(port), carried_by_port, .. } = &self.findings[&rank] else { continue };
                let choice = self.report.ports.entry((host, port.clone())).or_default();
                choice.ranks.push(rank);
                for (port, count) in carried_by_port {
                    *choice.connections.entry(port.clone()).or_default() += count;
                }
            }
        }
    }

    /// One pair of ranks stands for each pair of hosts.
    fn measure(&mut self, member: &mut Member<'_>, round: usize) -> Result<(), Error> {
        let can_speak = |rank| !self.silent.contains(&rank);
        let choose = |hosts| {
            let mut connections = self.connections(hosts);
            let (from, to, _) =
                connections.find(|&(from, to, link)| link.is_some() && can_speak(from) && can_speak(to))?;
            Some(((from, to), hosts))
        };
        let mut awaited: BTreeMap<_, _> = rounds::pairs_in(round, self.hosts.len()).filter_map(choose).collect();
        for &(from, to) in awaited.keys().filter(|(from, _)| *from != 0) {
            // A rank that cannot be told gives no answer, which is reported.
            let _ = member.tell(from, &Note::Measure(to));
        }

        let start = Instant::now();
        let mut own = awaited.keys().find(|(from, _)| *from == 0).map(|&(_, to)| member.measure(to));
        while !awaited.is_empty() {
            let note = if own.is_some() { own.take() } else { member.listen()? };
            if let Some(Note::Measured { from, to, speed }) = note {
                let Some(hosts) = awaited.remove(&(from, to)) else { continue };
                match speed {
                    Ok(speed) => self.report.pairs.entry(hosts).or_default().speed = Some(speed),
                    Err(cause) => self.give_up(to, &format!("rank {from}: {cause}")),
                }
            } else {
                let is_late = start.elapsed() > 2 * PATIENCE;
                let cause_for = |from| member.failure_of(from).or(is_late.then(|| "timed out".into()));
                awaited.retain(|&(from, _), _| {
                    cause_for(from).map(|cause| self.give_up(from, &format!("rank 0: {cause}"))).is_none()
                });
            }
        }
        Ok(())
    }

    fn give_up(&mut self, rank: usize, asker_and_cause: &str) {
        self.silent.insert(rank);
        let host = &self.findings[&rank].host.name;
        self.report.faults.push(format!("rank {rank} on {host} did not answer {asker_and_cause}"));
    }
}
