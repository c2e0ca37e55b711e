//! A client connects to a server, writes into its memory, tells it so, and reads the answer back.
//!
//! Run with `cargo run --example dat_rdma`; set `HAWSER_LINKS=tcp` to leave shared memory out.

use std::thread;
use std::time::Duration;

use dapl_core::{
    Close, ConnectionEvent, Ep, Evd, Event, Ia, Lmr, Psp, Pz, RemoteBuffer, Rights, Secret, Settings, Target,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(10));
const TEXT: &[u8] = b"make fast the hawser";

fn main() -> Result<()> {
    let settings = Settings::from_env()?;
    let ia = Ia::open(&settings)?;
    let evd = Evd::new(&ia, 16)?;
    let psp = Psp::new(&ia, &evd, None, Some(Secret::random()?))?;
    thread::scope(|scope| {
        let server = scope.spawn(|| serve(&ia, &evd));
        ask(&settings, psp.target())?;
        server.join().map_err(|_| "the server panicked")?
    })
}

fn serve(ia: &Ia, evd: &Evd) -> Result<()> {
    let pz = Pz::new(ia)?;
    let board = Lmr::with_rights(&pz, TEXT.len(), Rights { read: true, write: true })?;
    let ep = Ep::new(&pz, evd)?;
    ep.post_receive(&[], 0)?;

    let Event::Request(request) = next(evd)? else { return Err("expected a request".into()) };
    let RemoteBuffer { key, address } = board.remote();
    request.accept(&ep, &[&key.to_le_bytes()[..], &address.to_le_bytes()].concat())?;
    next(evd)?; // Established.

    next(evd)?; // The client's message, which comes after its write.
    board.write(0, &board.segment(..).to_vec()?.to_ascii_uppercase())?;
    ep.post_send(&[], 0)?;
    next(evd)?; // The send's completion.
    next(evd)?; // Disconnected.
    Ok(())
}

fn ask(settings: &Settings, server: &Target) -> Result<()> {
    let ia = Ia::open(settings)?;
    let (pz, evd) = (Pz::new(&ia)?, Evd::new(&ia, 16)?);
    let ep = Ep::new(&pz, &evd)?;
    ep.connect(server, &[], TIMEOUT)?;
    let Event::Connection { event: ConnectionEvent::Established(reply), .. } = next(&evd)? else {
        return Err("expected a connection".into());
    };
    let (key, address) = reply.split_first_chunk().ok_or("the reply is too short")?;
    let board = RemoteBuffer { key: u32::from_le_bytes(*key), address: u64::from_le_bytes(address.try_into()?) };

    let text = Lmr::new(&pz, TEXT.len())?;
    text.write(0, TEXT)?;
    ep.post_receive(&[], 0)?;
    ep.post_write(&[text.segment(..)], board, 1)?;
    ep.post_send(&[], 2)?;
    for _ in 0..3 {
        next(&evd)?;
    }
    ep.post_read(&[text.segment(..)], board, 3)?;
    next(&evd)?;

    let link = ep.link().ok_or("the connection is gone")?;
    println!("over {link}: {}", String::from_utf8(text.segment(..).to_vec()?)?);
    ep.disconnect(Close::Graceful)?;
    next(&evd)?; // Disconnected.
    Ok(())
}

/// The next event, unless it tells of a failure.
fn next(evd: &Evd) -> Result<Event> {
    use ConnectionEvent::{Disconnected, Established};
    match evd.wait(1, TIMEOUT)?.event.ok_or("timed out")? {
        Event::Completion(done) if done.result.is_err() => Err(format!("{done:?}").into()),
        Event::Connection { event, .. } if !matches!(event, Established(_) | Disconnected) => {
            Err(format!("{event:?}").into())
        }
        event => Ok(event),
    }
}
