//! Output as frames: a kind byte, a four-byte length, and the bytes. One sequence has both streams,
//! in the order read. Nodes store it, and the API sends it, in this form.

use crate::Cursor;

/// The kind and the length.
pub const HEADER_BYTES: usize = 5;
/// What a Linux pipe holds by default, so that one read makes one frame.
pub const MAX_FRAME_BYTES: usize = 64 << 10;
/// Stands in for output whose file is shorter than the task's exit says.
pub const CUT_NOTICE: &str = "the rest of this output was not kept, as it is past `max_output` or \
    `max_output_per_user`, or the node's disk is nearly full; use --output for more";
/// The response header that has the cursor for the next page, as a query string. The last page has
/// none.
pub const NEXT_HEADER: &str = "weir-next";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Stdout = 1,
    Stderr = 2,
    /// Names the task and attempt whose output follows.
    Heading = 3,
}

#[derive(Debug)]
pub struct Page {
    pub frames: bytes::Bytes,
    pub next: Option<Cursor>,
}

pub fn push_frame(frames: &mut Vec<u8>, kind: Kind, bytes: &[u8]) {
    for part in bytes.chunks(MAX_FRAME_BYTES) {
        frames.push(kind as u8);
        frames.extend((part.len() as u32).to_be_bytes());
        frames.extend(part);
    }
}

/// The whole frames at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (Kind, &[u8])> {
    std::iter::from_fn(move || {
        let (&[kind, length @ ..], rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let kind = [Kind::Stdout, Kind::Stderr, Kind::Heading]
            .into_iter()
            .find(|&known| known as u8 == kind)?;
        let (frame, rest) = rest.split_at_checked(u32::from_be_bytes(length) as usize)?;
        bytes = rest;
        Some((kind, frame))
    })
}
