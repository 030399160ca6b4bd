//! The frames of each released version are still understood, field by field.
#![cfg(test)]

use keiki_protocol::Decoder;

/// The frame as it reads, and as it is written again. A field that is not known would be lost.
fn understand(frame: &[u8], is_from_guest: bool) -> (String, Vec<u8>) {
    let (mut decoder, mut again) = (Decoder::new(), Vec::new());
    decoder.push(frame);
    if is_from_guest {
        let event = decoder.next_event().unwrap().unwrap();
        event.encode(&mut again).unwrap();
        (format!("{event:?}"), again)
    } else {
        let request = decoder.next_request().unwrap().unwrap();
        request.encode(&mut again).unwrap();
        (format!("{request:?}"), again)
    }
}

#[test]
fn every_frame_of_version_1_is_understood() {
    let lines = Vec::from_iter(include_str!("../../tests/formats/1/frames.txt").lines());
    assert_eq!(lines.len(), 34);
    for line in lines {
        let mut columns = line.split(" | ");
        let [side, name, hex] = [(); 3].map(|()| columns.next().unwrap());
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let frame = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
        let (shown, again) = understand(&frame, side == "guest");
        assert!(shown.starts_with(name) && again == frame, "{name}: {shown}");
        for field in columns {
            assert!(shown.contains(field), "{field}: {shown}");
        }
    }
}
