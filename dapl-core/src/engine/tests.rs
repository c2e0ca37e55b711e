use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::*;
use crate::types::{DtoError, LinkKind};

/// Notes the thread that is given a connection request.
struct Doorman(Option<ThreadId>);

impl Handler for Doorman {
    fn event(&mut self, _: &mut Adapter, event: Event) {
        if let Event::Request { .. } = event {
            self.0 = Some(thread::current().id());
        }
    }

    fn arrived(&mut self, _: u64, _: &Head, _: &mut Loan<'_>) -> Result<(), DtoError> {
        Ok(())
    }

    fn landed(&mut self, _: u64, _: Buffer) {}
}

#[test]
fn a_sleeping_waiter_takes_what_it_waits_for_without_the_helper() {
    let settings = Settings::default().with_links(&[LinkKind::Tcp]);
    let [waiter, caller] = [(); 2].map(|()| Engine::open(&settings, Doorman(None)).unwrap());
    let deadline = Instant::now() + Duration::from_secs(60);
    // On a crowded machine the helper may rightly take a waiter that is off its core to be away.
    let woke_alone = (0..20).any(|_| {
        let (_, qualifier) = waiter.lock().adapter.listen(None, None, 0).unwrap();
        let target = Target { address: waiter.lock().adapter.address().clone(), qualifier, secret: None };
        thread::scope(|scope| {
            scope.spawn(|| {
                // Long enough for a waiter to fall asleep.
                thread::sleep(Duration::from_millis(50));
                let adapter = &mut caller.lock().adapter;
                let ep = adapter.create_ep(0, 0);
                adapter.connect(ep, target, &[], None).unwrap();
            });
            waiter.wait(Some(deadline), |state| state.handler.0.take()).unwrap() == thread::current().id()
        })
    });
    assert!(woke_alone);
}
