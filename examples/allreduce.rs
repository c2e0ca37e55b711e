//! Every rank of a job adds up a slice of an integral, and an allreduce gives them all π.
//!
//! ```sh
//! cargo build --release --example allreduce && mpiexec -n 4 target/release/examples/allreduce
//! ```

use std::process::ExitCode;

use hawser_transport::{Collective, Error, Job, Operator, Reduction};

const STEPS: usize = 100_000;

fn main() -> ExitCode {
    compute().inspect_err(|error| eprintln!("allreduce: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn compute() -> Result<(), Error> {
    let job = Job::join()?;
    let midpoints = (job.rank()..STEPS).step_by(job.size()).map(|step| (step as f64 + 0.5) / STEPS as f64);
    let mut area = [midpoints.map(|x| 4.0 / (1.0 + x * x) / STEPS as f64).sum::<f64>()];

    job.world()?.run(Collective::Allreduce(&Operator::new(Reduction::Sum)?), &mut area[..])?;
    println!("rank {} of {}: pi is {:.8}", job.rank(), job.size(), area[0]);
    job.close()
}
