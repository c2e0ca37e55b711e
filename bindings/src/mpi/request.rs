//! Requests.

use hawser_transport::raw::Sink;
use hawser_transport::{Error, Status};

pub struct Requests {
    pub messages_sent: u64,
}

impl Sink for Requests {
    type Context = ();

    fn cancel_key((): &()) -> u64 {
        0
    }

    fn sent(&mut self, (): (), _: Result<(), Error>) {}

    fn received(&mut self, (): (), _: Option<&Status>, _: Result<(), Error>, _: bool) {}
}
