//! One decision for the whole job: Hawser carries it, or no rank uses Hawser.
//!
//! A collective call would hang if some rank lacked this library, so a [roll call](roll_call) comes first. After it
//! the ranks can use the host's collectives. They exchange ballots, and then check that their hosts reach each other.

mod board;
mod host_segment;
mod obstacle;
mod reach;
mod roll_call;
pub mod together;

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use hawser_transport::raw::{Domain, EndpointId, WakeAddress, identity};
use hawser_transport::{Address, Settings};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::abi::{self, Handle};
use super::job::Job;
use super::report::Report;
use super::request::{self, Requests};
use super::{communicator, host, interface, status};

/// How a program has started MPI.
#[derive(Clone, Copy, PartialEq)]
pub enum Model {
    World,
    Sessions,
}

/// A process's place in its job.
#[derive(Clone, Copy)]
pub struct Voter {
    pub model: Model,
    pub rank: usize,
    pub size: usize,
}

impl Voter {
    pub fn in_world() -> Option<Self> {
        let world = abi::get().comm_world;
        // SAFETY: MPI has started.
        let (rank, size) = unsafe {
            (host::output(|rank| host::Comm_rank(world, rank))?, host::output(|size| host::Comm_size(world, size))?)
        };
        Some(Self { model: Model::World, rank: rank as usize, size: size as usize })
    }
}

/// What each rank tells the others. The flags are 0 or 1.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ballot {
    address: [u8; Address::LEN],
    /// Ranks with the same one can share memory.
    node: [u8; 8],
    /// Padded with zeros.
    host_name: [u8; 64],
    wake_address: WakeAddress,
    /// Whether that address is one.
    awaits_segment: u8,
    objects: u8,
    demands_hawser: u8,
    declines_collectives: u8,
    wants_report: u8,
    connects_all: u8,
}

impl Ballot {
    fn host_name(&self) -> &str {
        str::from_utf8(&self.host_name).unwrap_or_default().trim_end_matches('\0')
    }
}

/// What a rank prepares on its own.
struct Candidate {
    settings: Settings,
    domain: Domain<Requests>,
    endpoint: EndpointId,
    address: Address,
    wake_address: Option<WakeAddress>,
    highest_tag: u32,
}

/// Gives the job if every rank is for it. Otherwise one rank says why, and if Hawser is demanded the job ends.
pub fn hold(voter: Voter, make_private: fn(Handle) -> Option<Handle>, obstacle: Option<String>) -> Option<Job> {
    let is_demanded = interface::is_hawser_demanded();
    let errors_return = abi::get().errors_return()?;
    if let Err(roll_call::Failed { why, is_speaker }) = roll_call::take(voter, errors_return) {
        stand_aside(voter, is_speaker.then_some(&why), is_demanded);
        return None;
    }
    let Some(private) = make_private(errors_return) else {
        stand_aside(voter, Some("the MPI would not make a communicator"), is_demanded);
        return None;
    };
    let job = decide(voter, private, obstacle.map_or_else(|| prepare(voter, private), Err));
    if job.is_none() {
        // SAFETY: every rank has come to the same decision.
        unsafe { host::Comm_free(&mut abi::get().store(private)) };
    }
    job
}

/// Says `why`, if this rank is the one to, and ends the job if Hawser is demanded.
fn stand_aside(voter: Voter, why: Option<&str>, is_demanded: bool) {
    /// Time for another rank to speak, and for the launcher to pass that on.
    const GRACE: Duration = Duration::from_secs(2);
    match why {
        Some(why) => interface::say(&interface::notice(why, is_demanded)),
        None if is_demanded => std::thread::sleep(GRACE),
        None => {}
    }
    if is_demanded {
        if voter.model == Model::World {
            // A launcher may drop what it has not read when the job is aborted.
            std::thread::sleep(GRACE / 20);
            // SAFETY: MPI has started.
            unsafe { host::Abort(abi::get().comm_world, 1) };
        }
        std::process::exit(1);
    }
}

fn prepare(voter: Voter, private: Handle) -> Result<Candidate, String> {
    let settings = Settings::from_env().map_err(|error| error.to_string())?;
    identity::set_rank(voter.rank as u32);
    // Otherwise the log starts after the vote, so that a job which stands aside says so in one line.
    if std::env::var_os("HAWSER_LOG").is_some() {
        settings.install_logger();
    }
    obstacle::check(&settings)?;
    let integer_offset = request::find_integer_offset(private).ok_or("its MPI's requests have an unknown layout")?;
    status::learn_from_host(private, voter.rank as c_int);
    let highest_tag = highest_tag(voter, private).ok_or("its MPI has no MPI_TAG_UB")?;
    let open = || {
        let domain = Domain::open(&settings, Requests::new(integer_offset))?;
        let (endpoint, address) = domain.with(|access| {
            let endpoint = access.open_endpoint()?;
            access.set_buffering_limit(endpoint, buffering_limit())?;
            access.address(endpoint).map(|address| (endpoint, address))
        })?;
        Ok((domain, endpoint, address))
    };
    let (domain, endpoint, address) = open().map_err(|error: hawser_transport::Error| error.to_string())?;
    let wake_address = domain.with(|access| access.prepare_for_host_segment()).ok();
    Ok(Candidate { settings, domain, endpoint, address, wake_address, highest_tag })
}

/// The longest standard send that the host may complete unreceived. Programs whose ranks both send first rely on it.
fn buffering_limit() -> usize {
    // Intel MPI buffers what its memory holds. The others' limits depend on their network layer.
    if host::version().starts_with("Intel") { 32 << 20 } else { 256 << 10 }
}

fn highest_tag(voter: Voter, private: Handle) -> Option<u32> {
    let comm = if voter.model == Model::World { abi::get().comm_world } else { private };
    let mut value = std::ptr::null_mut();
    // SAFETY: the communicator is live, and this attribute's value is the address of an `int`.
    unsafe {
        host::output(|found| host::Comm_get_attr(comm, abi::get().tag_ub_key, &raw mut value, found))?;
        value.cast::<c_int>().as_ref().and_then(|&tag| tag.try_into().ok())
    }
}

fn exchange_ballots(voter: Voter, private: Handle, candidate: Option<&Candidate>) -> Option<Vec<Ballot>> {
    let demands_hawser = interface::is_hawser_demanded().into();
    let host_name = identity::host_name().into_bytes();
    let mine = candidate.map_or(Ballot { objects: 1, demands_hawser, ..Ballot::new_zeroed() }, |candidate| Ballot {
        address: candidate.address.to_bytes(),
        node: reach::node_id().to_ne_bytes(),
        host_name: std::array::from_fn(|index| host_name.get(index).copied().unwrap_or(0)),
        wake_address: candidate.wake_address.unwrap_or(WakeAddress::new_zeroed()),
        awaits_segment: candidate.wake_address.is_some().into(),
        objects: 0,
        demands_hawser,
        declines_collectives: (candidate.settings.collectives == Some(false)).into(),
        wants_report: candidate.settings.report.into(),
        connects_all: candidate.settings.connect_all.into(),
    });
    together::gather(private, voter.size, &mine)
}

/// The lowest rank that objects, if any does.
fn first_objector(voter: Voter, private: Handle, objects: bool) -> Option<usize> {
    match together::gather(private, voter.size, &u8::from(objects)) {
        Some(all) => all.iter().position(|&objects| objects != 0),
        None => objects.then_some(voter.rank),
    }
}

fn decide(voter: Voter, private: Handle, candidate: Result<Candidate, String>) -> Option<Job> {
    let Some(ballots) = exchange_ballots(voter, private, candidate.as_ref().ok()) else {
        stand_aside(voter, Some("the MPI could not exchange the ranks' addresses"), interface::is_hawser_demanded());
        return None;
    };
    let is_demanded = ballots.iter().any(|ballot| ballot.demands_hawser != 0);
    let settings = candidate.as_ref().ok().map(|candidate| candidate.settings.clone());
    let mut objector = ballots.iter().position(|ballot| ballot.objects != 0);
    let job = match candidate {
        Ok(candidate) if objector.is_none() => {
            let job = assemble_and_connect(voter, private, candidate, &ballots);
            objector = first_objector(voter, private, job.is_err());
            job
        }
        Ok(_) => Err(String::new()),
        Err(why) => Err(why),
    };
    let Some(objector) = objector else {
        settings.inspect(Settings::install_logger);
        return job.ok();
    };
    let why = job
        .as_ref()
        .err()
        .filter(|_| objector == voter.rank)
        .map(|why| format!("at rank {objector} ({}), {why}", identity::host_name()));
    stand_aside(voter, why.as_deref(), is_demanded);
    if let Ok(job) = job {
        // SAFETY: the job was never used.
        unsafe { host::Group_free(&mut abi::get().store(job.group)) };
    }
    None
}

fn assemble_and_connect(
    voter: Voter,
    private: Handle,
    candidate: Candidate,
    ballots: &[Ballot],
) -> Result<Job, String> {
    let settings = candidate.settings.clone();
    let job = assemble(voter, private, candidate, ballots);
    host_segment::join(job.as_ref().ok(), private, ballots);
    let job = job?;
    let nodes: Vec<_> = ballots.iter().map(|ballot| u64::from_ne_bytes(ballot.node)).collect();
    reach::check(&job, &settings, &nodes, ballots.iter().any(|ballot| ballot.connects_all != 0))?;
    Ok(job)
}

fn assemble(voter: Voter, private: Handle, candidate: Candidate, ballots: &[Ballot]) -> Result<Job, String> {
    let Candidate { settings, domain, endpoint, highest_tag, .. } = candidate;
    let insert =
        |ballot: &Ballot| domain.with(|access| access.insert(endpoint, &Address::from_bytes(&ballot.address)?));
    let members: Arc<[_]> = ballots.iter().map(insert).collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    let hosts: Vec<_> = ballots.iter().map(Ballot::host_name).collect();
    domain.with(|access| access.set_job(endpoint, &members, &hosts)).map_err(|error| error.to_string())?;
    let any = |flag: fn(&Ballot) -> u8| ballots.iter().any(|ballot| flag(ballot) != 0);
    let refused = "its MPI would not describe the job";
    Ok(Job {
        domain,
        endpoint,
        rank: voter.rank,
        members,
        private,
        // SAFETY: the communicator is live.
        group: abi::get().output(|group| unsafe { host::Comm_group(private, group) }).ok_or(refused)?,
        key: communicator::create_key().ok_or(refused)?,
        highest_tag,
        carries_collectives: !any(|ballot| ballot.declines_collectives),
        report: any(|ballot| ballot.wants_report).then(Report::new),
        settings,
    })
}
