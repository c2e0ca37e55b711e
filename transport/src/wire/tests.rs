use super::frame::REFUSALS;
use super::*;
use crate::atomic::{AtomicOp, NUMBERS};
use crate::types::{Datatype, Envelope, Label, Place, TagSpace};

const AT: Place = Place { key: u64::MAX, address: u64::MAX - 1 };

fn atomic(op: AtomicOp, datatype: Datatype, len: u16) -> Header {
    Header::Request(AT, Request::Atomic(AtomicRequest { op, datatype, len, fetches: true }))
}

fn assert_survives(header: Header, fields: ChannelFields) {
    assert_eq!(DecodedHead::decode(&fields.add_to(header.encode())), Some(DecodedHead { header, fields }));
}

#[test]
fn a_message_survives_the_wire_with_any_channel_fields() {
    let labels = [Label::untagged(), Label::untagged().with_data(1), Label::tagged(0), Label::tagged(7).with_data(0)];
    let envelopes = labels.map(Envelope::from).into_iter().chain([Envelope::in_space(TagSpace::new(u64::MAX), 3)]);
    let ack = |ticket, when| Some(AckRequest { ticket, when });
    for envelope in envelopes {
        for ack in [None, ack(0, AckWhen::Arrived), ack(u32::MAX, AckWhen::Matched)] {
            for (rendezvous, credits) in [(false, 0), (false, u16::MAX), (true, 0)] {
                let fields = ChannelFields { rendezvous, credits, ack, ..ChannelFields::default() };
                assert_survives(Header::Message(envelope), fields);
                let is_plain = fields == ChannelFields::default() && envelope.data.is_none();
                let head = fields.add_to(Header::Message(envelope).encode());
                assert_eq!(plain_message(&head), is_plain.then_some(envelope));
            }
        }
    }
}

#[test]
fn every_other_frame_survives_the_wire() {
    let mut headers = vec![
        Header::Piece { group: 1, call: u64::MAX },
        Header::GroupFailed { group: 1, fault: 2 },
        Header::Request(AT, Request::Get { len: 1 << 47 }),
        Header::HighData(u64::MAX),
        Header::Reply(Reply::Done(u32::MAX)),
        Header::Reply(Reply::Fetched),
        Header::Control(Control::Credits(u32::MAX)),
        Header::Control(Control::Ack { ticket: u32::MAX }),
        Header::Control(Control::Decline { ticket: 1, reason: DeclineReason::Closing }),
        Header::Control(Control::Decline { ticket: 2, reason: DeclineReason::Canceled }),
        Header::Control(Control::Cancel { ticket: 3 }),
        Header::Control(Control::Cts { ticket: u32::MAX, len: u64::MAX }),
        Header::Control(Control::Receipt),
        Header::Control(Control::Closing),
        Header::Data,
        Header::Control(Control::Recycle),
        Header::Control(Control::KeepOpen),
        Header::Grant { key: u64::MAX },
        Header::Control(Control::Revoke { key: u64::MAX, serial: 1 }),
        Header::Control(Control::Release { key: 1, serial: u32::MAX }),
    ];
    headers.extend([None, Some(0), Some(LOW_DATA)].map(|data| Header::Request(AT, Request::Put { data })));
    headers.push(Header::Request(AT, Request::Call { selector: u32::MAX - 1, output_len: u16::MAX }));
    headers.extend(REFUSALS.map(|kind| Header::Reply(Reply::Refused(kind))));
    for &op in AtomicOp::ALL.iter() {
        let supported = NUMBERS.iter().filter(|&&datatype| op.supports(datatype));
        headers.extend(supported.map(|&datatype| atomic(op, datatype, 64)));
    }
    for header in headers {
        assert_survives(header, ChannelFields::default());
    }
}

#[test]
fn a_head_that_makes_no_sense_is_refused() {
    let rendezvous = ChannelFields { rendezvous: true, ..ChannelFields::default() };
    for head in [
        atomic(AtomicOp::BitOr, Datatype::F32, 4).encode(),
        atomic(AtomicOp::Sum, Datatype::U64, 12).encode(),
        atomic(AtomicOp::Sum, Datatype::U8, u16::MAX).encode(),
        rendezvous.add_to(atomic(AtomicOp::Sum, Datatype::U8, 1).encode()),
        [127, 0, 0],
    ] {
        assert_eq!(DecodedHead::decode(&head), None);
    }
}
