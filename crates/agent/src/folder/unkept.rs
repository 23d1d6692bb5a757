//! Attached tasks' output that is not on the disk. The agent holds each task's latest part until
//! its reader has it.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use weir_protocol::agent::LogId;

use super::whole_frames;
use crate::link::Unkept;

/// A part is at most about 2 MiB, so this is room for a large node's worth of tasks that end at
/// once.
const MAX_BYTES: usize = 256 << 20;
/// A smaller part counts as this much, which bounds their number too.
const LEAST_BYTES: usize = 64 << 10;
/// A reader whose connection breaks asks for its last page again within this time.
const KEPT_AFTER_READING: Duration = Duration::from_secs(60);
/// The reader may be a pager that someone has left open overnight.
const KEPT_UNREAD: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug)]
struct Part {
    offset: u64,
    frames: Bytes,
    expires: Instant,
}

impl Part {
    fn cost(&self) -> usize {
        self.frames.len().max(LEAST_BYTES)
    }
}

#[derive(Debug, Default)]
pub struct UnkeptOutput(Mutex<HashMap<LogId, Part>>);

impl UnkeptOutput {
    fn parts(&self) -> MutexGuard<'_, HashMap<LogId, Part>> {
        self.0.lock().expect("a panic ends the agent")
    }

    /// Replaces the task's last part. If memory is short, those that would expire first make way.
    pub fn insert(&self, output: Unkept) {
        let part = Part {
            offset: output.offset,
            frames: output.frames,
            expires: Instant::now() + KEPT_UNREAD,
        };
        let mut parts = self.parts();
        parts.insert(output.log, part);
        let mut bytes: usize = parts.values().map(Part::cost).sum();
        while bytes > MAX_BYTES {
            let Some((&first, part)) = parts.iter().min_by_key(|(_, part)| part.expires) else {
                return;
            };
            bytes -= part.cost();
            parts.remove(&first);
        }
    }

    /// The frames at `offset`, if they are here.
    pub fn read(&self, log: LogId, offset: u64) -> Option<Bytes> {
        let mut parts = self.parts();
        let part = parts.get_mut(&log)?;
        let start = offset
            .checked_sub(part.offset)
            .filter(|&start| start < part.frames.len() as u64)?;
        part.expires = Instant::now() + KEPT_AFTER_READING;
        Some(whole_frames(part.frames.slice(start as usize..)))
    }

    pub fn expire(&self) {
        let now = Instant::now();
        self.parts().retain(|_, part| now < part.expires);
    }
}
