//! The bulky part of a job, which stays on disk until the job has a grant.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use weir_protocol::Error;
use weir_protocol::text::OsText;

use super::Store;

#[derive(Debug, Serialize, Deserialize)]
pub struct Work {
    pub environment: Environment,
    pub lines: Option<ListId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Environment {
    pub digest: [u8; 32],
    /// Each entry is followed by a NUL.
    pub block: Bytes,
}

impl Environment {
    pub fn new(entries: Vec<OsText>) -> Self {
        let block = Bytes::from(
            entries
                .iter()
                .flat_map(|entry| [&entry.0[..], &[0]])
                .collect::<Vec<_>>()
                .concat(),
        );
        Self {
            digest: Sha256::digest(&block).into(),
            block,
        }
    }
}

/// Names the stored lines of an `--each-line` job.
pub type ListId = u64;

/// Some of a list's lines. Lines count from 1.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lines {
    pub first: u32,
    /// Each is followed by a line feed.
    pub text: String,
}

impl Lines {
    /// Small enough to read for one task, so that no job's list is ever all in memory.
    const BYTES: usize = 64 << 10;

    pub fn in_parts<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<Self> {
        let mut parts = Vec::<Self>::new();
        for (number, line) in (1..).zip(lines) {
            if parts
                .last()
                .is_none_or(|part| part.text.len() + line.len() >= Self::BYTES)
            {
                parts.push(Self {
                    first: number,
                    text: String::new(),
                });
            }
            parts
                .last_mut()
                .expect("one has been added")
                .text
                .extend([line, "\n"]);
        }
        parts
    }
}

/// The part of a list that was last read.
#[derive(Debug, Default)]
pub struct Bookmark {
    first: u32,
    lines: Vec<String>,
}

impl Bookmark {
    pub fn line(&mut self, list: ListId, number: u32, store: &Store) -> Result<String, Error> {
        if !(self.first..self.first + self.lines.len() as u32).contains(&number) {
            let Lines { first, text } = store.lines(list, number)?;
            *self = Self {
                first,
                lines: text.lines().map(String::from).collect(),
            };
        }
        self.lines
            .get((number - self.first) as usize)
            .cloned()
            .ok_or_else(|| store.damaged(format!("line {number} is missing")))
    }
}
