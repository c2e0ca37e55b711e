//! The time of each collective, by size.

use std::io;
use std::time::{Duration, Instant};

use hawser_transport::{Collective, Group, Operator, Parts, Reduction};

use super::sizes::Sizes;
use crate::error::Error;

const BATCH: Duration = Duration::from_millis(4);
const BATCHES: usize = 5;

/// A heading, and the collective for a given root.
type Column<'a> = (&'static str, &'a dyn Fn(usize) -> Collective<'a, f64>);

/// How many lines the table has.
pub fn lines(sizes: &Sizes) -> usize {
    2 + sizes.0.len()
}

/// Every member calls it, and the first prints the table's lines.
pub fn measure(
    group: &mut Group<'_>,
    sizes: &Sizes,
    mut print: impl FnMut(&str) -> io::Result<()>,
) -> Result<(), Error> {
    let (sum, parts) = (&Operator::new(Reduction::Sum)?, Parts::Equal);
    let columns: [Column<'_>; 10] = [
        ("broadcast", &|root| Collective::Broadcast { root }),
        ("reduce", &|root| Collective::Reduce { root, operator: sum }),
        ("allreduce", &|_| Collective::Allreduce(sum)),
        ("red-scatter", &|_| Collective::ReduceScatter { parts, operator: sum }),
        ("scan", &|_| Collective::Scan(sum)),
        ("exscan", &|_| Collective::ExclusiveScan(sum)),
        ("gather", &|root| Collective::Gather { root, parts }),
        ("scatter", &|root| Collective::Scatter { root, parts }),
        ("allgather", &|_| Collective::Allgather(parts)),
        ("alltoall", &|_| Collective::Alltoall { sent: parts, received: parts }),
    ];
    let is_first = group.rank() == 0;
    let mut print = |line: String| if is_first { print(&line) } else { Ok(()) };

    print(format!("barrier: {:.2} us", time(group, |group, _| Ok(group.barrier()?))? * 1e6))?;
    print(columns.iter().fold(format!("{:>10}", "bytes"), |line, (name, _)| format!("{line}{name:>12}")))?;
    for &bytes in &sizes.0 {
        let mut line = format!("{bytes:>10}");
        for (_, collective) in columns {
            line += &format!("{:>12.2}", time_one(group, collective, bytes)? * 1e6);
        }
        print(line)?;
    }
    Ok(())
}

/// The longer buffer has `bytes`, or the next length that divides into whole elements.
fn time_one<'a>(
    group: &mut Group<'_>,
    collective: impl Fn(usize) -> Collective<'a, f64>,
    bytes: usize,
) -> Result<f64, Error> {
    let (count, size) = (bytes.div_ceil(size_of::<f64>()), group.size());
    let part = count.div_ceil(size);
    let (input, output) = match collective(0) {
        Collective::Gather { .. } | Collective::Allgather(_) => (part, part * size),
        Collective::Scatter { .. } | Collective::ReduceScatter { .. } => (part * size, part),
        Collective::Alltoall { .. } => (part * size, part * size),
        _ => (count, count),
    };
    // Not zeroes, which would all be read from the kernel's one zero page.
    let (input, mut output) = (vec![1.0; input], vec![1.0; output]);
    time(group, |group, root| match collective(root) {
        broadcast @ Collective::Broadcast { .. } => Ok(group.run(broadcast, &mut output[..])?),
        other => Ok(group.run(other, (&input[..], &mut output[..]))?),
    })
}

/// Seconds for one call at the slowest member, in the median batch. The members take turns as root.
fn time(group: &mut Group<'_>, mut call: impl FnMut(&mut Group<'_>, usize) -> Result<(), Error>) -> Result<f64, Error> {
    let (max, size) = (Operator::new(Reduction::Max)?, group.size());
    let mut batch = |calls: usize| {
        group.barrier()?;
        let start = Instant::now();
        (0..size).cycle().take(calls).try_for_each(|root| call(group, root))?;
        let mut seconds = [start.elapsed().as_secs_f64()];
        group.run(Collective::Allreduce(&max), &mut seconds[..])?;
        Ok::<_, Error>(seconds[0])
    };
    // The first call pays for connections and for page faults.
    batch(1)?;
    let mut calls = 1;
    while batch(calls)? < BATCH.as_secs_f64() {
        calls *= 2;
    }
    let mut times = (0..BATCHES).map(|_| batch(calls)).collect::<Result<Vec<_>, _>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2] / calls as f64)
}
