//! The bulky part of a job, which stays on disk until the job has a grant.

use std::ops::Range;

use bytes::Bytes;
use sha2::{Digest, Sha256};
use weir_api::text::OsText;

#[derive(Debug)]
pub struct Work {
    pub environment: Environment,
    pub lines: Option<Lines>,
}

#[derive(Debug)]
pub struct Environment {
    pub digest: [u8; 32],
    /// Each entry is followed by a NUL.
    pub block: Bytes,
}

impl Environment {
    pub fn new(entries: Vec<OsText>) -> Self {
        let block =
            Bytes::from(entries.iter().flat_map(|entry| [&entry.0[..], &[0]]).collect::<Vec<_>>().concat());
        Self { digest: Sha256::digest(&block).into(), block }
    }
}

/// The lines of an `--each-line` job, however they end, and without the blank ones.
#[derive(Debug)]
pub struct Lines {
    pub text: String,
    spans: Vec<Range<u32>>,
}

impl Lines {
    pub fn new(text: String) -> Self {
        let mut start = 0;
        let spans = text.split(['\n', '\r']).filter_map(|line| {
            let span = start..start + line.len() as u32;
            start = span.end + 1;
            (!line.trim().is_empty()).then_some(span)
        });
        Self { spans: spans.collect(), text }
    }

    pub fn count(&self) -> u32 {
        self.spans.len() as u32
    }

    /// Lines count from 1.
    pub fn get(&self, number: u32) -> &str {
        let span = &self.spans[number as usize - 1];
        &self.text[span.start as usize..span.end as usize]
    }
}
