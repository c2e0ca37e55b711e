//! Gives the surveys what they need of the other parts.

use dapl_core::engine::{Adapter, Event};
use hawser_diagnosis::{Detail, Rank};

use super::Worker;
use crate::collective::Collectives;
use crate::pool::Pool;
use crate::status::{self, Survey};
use crate::tagged::Tagged;
use crate::types::Sink;

fn describe<S: Sink>(
    pool: &Pool,
    tagged: &mut Tagged<S>,
    collectives: &Collectives,
    adapter: &Adapter,
    detail: Detail,
) -> Rank {
    status::describe(pool, tagged.listing(), collectives, adapter, detail, &mut |rank, inquiry| {
        tagged.sink.describe(rank, inquiry)
    })
}

impl<S: Sink> Worker<S> {
    #[cold]
    pub fn start_survey(&mut self, adapter: &mut Adapter, detail: Detail) -> Survey {
        let own = describe(&self.pool, &mut self.tagged, &self.collectives, adapter, detail);
        self.surveys.start(adapter, &self.pool, detail, own)
    }

    #[cold]
    pub(super) fn advance_surveys(&mut self, adapter: &mut Adapter) {
        self.surveys.advance(adapter, &self.pool, &mut |adapter, detail| {
            describe(&self.pool, &mut self.tagged, &self.collectives, adapter, detail)
        });
    }

    #[cold]
    pub(super) fn on_survey_event(&mut self, adapter: &mut Adapter, event: Event) {
        // What a connection has brought comes before its end.
        self.advance_surveys(adapter);
        self.surveys.handle(adapter, &self.pool, event);
    }
}
