//! The queue pair against a peer that breaks the protocol.

use std::net::Ipv4Addr;

use zerocopy::IntoBytes;

use super::*;
use crate::link::Head;
use crate::link::qp::Loan;
use crate::link::tcp::StreamPipe;
use crate::os::{Net, Os};
use crate::types::{LinkKind, Route, Token};

struct Discard;

impl MessageSink for Discard {
    fn arrived(&mut self, _: u64, _: &Head, _: &mut Loan<'_>) -> Result<(), DtoError> {
        Ok(())
    }

    fn try_arrived(&mut self, _: u64, _: &Head, _: WholeBody<'_>) -> Taken {
        Taken::Yes
    }

    fn landed(&mut self, _: u64, _: Buffer) {}

    fn written(&mut self, _: u64, _: u32, _: usize) -> Result<(), DtoError> {
        Ok(())
    }
}

#[test]
fn a_reply_cannot_complete_a_request_whose_body_is_still_being_sent() {
    let net = Net::Os(Os::new(&crate::settings::Settings::default()).unwrap());
    let (listener, qualifier) = net.listen(LinkKind::Shm, None, 0).unwrap();
    let socket =
        net.dial(Route { link: LinkKind::Shm, ip: Ipv4Addr::LOCALHOST.into(), folder: None }, qualifier).unwrap();
    let peer = listener.accept().unwrap();
    let mut resources = Resources::new(net);
    let ep = EpId::default();
    let mut pair = QueuePair::new(Pipe::Stream(StreamPipe::new(socket, Token::Endpoint(ep), &[])), ep, 0, 0);

    let more_than_a_socket_holds = vec![0; 32 << 20].into_boxed_slice();
    pair.request(&mut resources, Request::Send(Head::default()), more_than_a_socket_holds.into(), 0);
    let control = Frame { kind: FrameKind::Reply, head: Head::default() }.control(0);
    peer.write([control.to_le(), 0, 0, 0].as_bytes()).unwrap();

    let end = pair.read_stream(&mut resources, &mut Discard);
    assert!(matches!(&end, Err(End::Broken(failure)) if failure.status == DtoError::BadResponse), "{end:?}");
    assert!(resources.events.is_empty());
}
