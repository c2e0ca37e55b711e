//! The speed of the reduction kernels, and the time of each collective between two threads.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use hawser_transport::{
    Collective, Datatype, Endpoint, Error, Group, LinkKind, Operator, Parts, Reduction, Settings, raw,
};

/// Three buffers of this length fit a core's first cache.
const KERNEL_BYTES: usize = 8 << 10;
/// Of a collective's longer buffer.
const SIZES: [usize; 3] = [16, 64 << 10, 4 << 20];

fn kernels(criterion: &mut Criterion) -> Result<(), Error> {
    use Datatype::*;
    let cases: [(Reduction, &[Datatype]); 6] = [
        (Reduction::Sum, &[U8, I32, I64, I128, F16, Bf16, F32, F64, ComplexF64]),
        (Reduction::Prod, &[I64, F64, ComplexF32]),
        (Reduction::Max, &[I16, F32]),
        (Reduction::LogicalAnd, &[I32]),
        (Reduction::BitXor, &[U64]),
        (Reduction::MinLoc, &[PairI32I32, PairF64I32]),
    ];
    // As floats of any width, these bytes are ordinary numbers.
    let (operand, mut out) = (vec![0x3f_u8; KERNEL_BYTES], vec![0; KERNEL_BYTES]);
    let mut group = criterion.benchmark_group("kernel");
    group.throughput(Throughput::Bytes(KERNEL_BYTES as u64));
    for (reduction, datatypes) in cases {
        for &datatype in datatypes {
            let operator = raw::Operator::new(reduction, datatype)?;
            group.bench_function(format!("{reduction:?}/{datatype:?}"), |bencher| {
                // SAFETY: both have so many bytes.
                bencher.iter(|| unsafe {
                    operator.apply(black_box(out.as_mut_ptr()), operand.as_ptr(), operand.as_ptr(), KERNEL_BYTES)
                });
            });
        }
    }
    group.finish();
    Ok(())
}

/// A collective's name, and the shares of the size that its input and its output have, in halves.
type Case<'a> = (&'static str, Collective<'a, f64>, [usize; 2]);

fn cases(operator: &Operator<f64>) -> [Case<'_>; 11] {
    let (root, parts) = (0, Parts::Equal);
    [
        ("barrier", Collective::Barrier, [0, 0]),
        ("broadcast", Collective::Broadcast { root }, [0, 2]),
        ("reduce", Collective::Reduce { root, operator }, [2, 2]),
        ("allreduce", Collective::Allreduce(operator), [2, 2]),
        ("reduce_scatter", Collective::ReduceScatter { parts, operator }, [2, 1]),
        ("scan", Collective::Scan(operator), [2, 2]),
        ("exclusive_scan", Collective::ExclusiveScan(operator), [2, 2]),
        ("gather", Collective::Gather { root, parts }, [1, 2]),
        ("scatter", Collective::Scatter { root, parts }, [2, 1]),
        ("allgather", Collective::Allgather(parts), [1, 2]),
        ("alltoall", Collective::Alltoall { sent: parts, received: parts }, [2, 2]),
    ]
}

/// One member's part in so many calls, and the time until both have finished.
fn repeat(
    group: &mut Group<'_>,
    (_, collective, halves): Case<'_>,
    size: usize,
    calls: u64,
) -> Result<Duration, Error> {
    let [input, mut output] = halves.map(|halves| vec![1.0; halves * size / 2 / size_of::<f64>()]);
    group.barrier()?;
    let start = Instant::now();
    for _ in 0..calls {
        if input.is_empty() {
            group.run(collective, &mut output[..])?
        } else {
            group.run(collective, (&input[..], &mut output[..]))?
        }
    }
    group.barrier().map(|()| start.elapsed())
}

fn collectives(criterion: &mut Criterion, link: LinkKind) -> Result<(), Error> {
    let settings = Settings::default().with_links(&[link]);
    let [first, second] = &[Endpoint::with_settings(&settings)?, Endpoint::with_settings(&settings)?];
    let members = |at: &Endpoint| Ok::<_, Error>([at.insert(first.address())?, at.insert(second.address())?]);
    let (mut ours, mut theirs) = (first.group(&members(first)?, 0)?, second.group(&members(second)?, 0)?);
    for case @ (name, _, halves) in cases(&Operator::new(Reduction::Sum)?) {
        let mut group = criterion.benchmark_group(name);
        for &size in if halves == [0, 0] { &[0][..] } else { &SIZES } {
            group.bench_function(BenchmarkId::new(link.to_string(), size), |bencher| {
                bencher.iter_custom(|calls| {
                    thread::scope(|scope| {
                        scope.spawn(|| repeat(&mut theirs, case, size, calls).expect("the second member's calls work"));
                        repeat(&mut ours, case, size, calls).expect("the first member's calls work")
                    })
                });
            });
        }
        group.finish();
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    let brief = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    let mut criterion = brief.sample_size(20).configure_from_args();
    kernels(&mut criterion)?;
    collectives(&mut criterion, LinkKind::Shm)?;
    collectives(&mut criterion, LinkKind::Tcp)?;
    criterion.final_summary();
    Ok(())
}
