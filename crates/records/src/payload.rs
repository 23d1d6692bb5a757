//! The bulky part of a job, which stays on disk until the job has a grant.

use bytes::Bytes;
use ring::digest::{SHA256, digest};
use weir_protocol::text::OsText;

/// A part of a list is small enough to read for one task, so no job's list is ever all in memory.
const BYTES_IN_A_PART: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Payload {
    pub environment: Environment,
    pub lines: Option<ListId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Environment {
    /// The SHA-256 of `block`. Jobs that have the same environment share one copy in the store.
    pub digest: [u8; 32],
    /// Each entry is followed by a NUL.
    pub block: Bytes,
}

impl Environment {
    pub fn new(entries: Vec<OsText>) -> Self {
        let mut block = Vec::new();
        for entry in entries {
            block.extend_from_slice(&entry.0);
            block.push(0);
        }
        let digest = digest(&SHA256, &block);
        Self {
            digest: digest.as_ref().try_into().expect("a SHA-256 has 32 bytes"),
            block: block.into(),
        }
    }
}

/// Names the stored lines of an `--each-line` job.
pub type ListId = u64;

/// Some of a list's lines.
#[derive(Clone, Debug, PartialEq)]
pub struct Lines {
    /// The number of the first, counting from 1.
    pub first: u32,
    /// Each line is followed by a line feed.
    pub text: String,
}

impl Lines {
    pub fn in_parts<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<Self> {
        let mut parts = Vec::<Self>::new();
        for (number, line) in (1..).zip(lines) {
            let has_room = |part: &Self| part.text.len() + line.len() < BYTES_IN_A_PART;
            if !parts.last().is_some_and(has_room) {
                parts.push(Self {
                    first: number,
                    text: String::new(),
                });
            }
            let part = parts.last_mut().expect("one has been added");
            part.text.extend([line, "\n"]);
        }
        parts
    }
}
