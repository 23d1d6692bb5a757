//! A supervisor's record of one grant. A start is written before the task is spawned, so a launch that the
//! journal lacks is known never to have run (R8).

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use weir_api::agent::{Exit, GrantState, Launch, Outcome, encode};
use weir_api::units::Micros;

use crate::link::Binding;
use crate::process_tree::ProcessId;

#[derive(Debug, Serialize, Deserialize)]
pub enum Entry {
    Bound(Box<Binding>, ProcessId),
    Started(Launch, Micros),
    /// The last start did not happen after all.
    Unstarted,
    Ended(Exit),
    /// The manager has recorded the exits below this, so they need not be told again.
    Settled(Launch),
}

pub struct Journal {
    file: File,
    /// After a write that failed, perhaps half done, nothing more could be read back.
    torn: bool,
}

impl Journal {
    /// The file must be open for appending.
    pub fn new(file: File) -> Self {
        Self { file, torn: false }
    }

    pub fn append(&mut self, entry: &Entry) -> io::Result<()> {
        if self.torn {
            return Err(io::Error::other("an earlier write failed"));
        }
        self.file.write_all(&encode(entry)).inspect_err(|_| self.torn = true)
    }

    pub fn clear(&mut self) {
        self.torn = self.file.set_len(0).is_err();
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

/// What a journal says.
pub struct Replay {
    pub binding: Box<Binding>,
    pub supervisor: ProcessId,
    pub state: GrantState,
    pub started: Micros,
}

impl Replay {
    /// `None` if the supervisor had no grant.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        let bytes = std::fs::read(path)?;
        let mut rest = bytes.as_slice();
        let mut entries = std::iter::from_fn(|| rmp_serde::from_read(&mut rest).ok());
        let Some(Entry::Bound(binding, supervisor)) = entries.next() else { return Ok(None) };
        let state = GrantState::untouched(binding.grant);
        let mut replay = Self { binding, supervisor, state, started: 0 };
        for entry in entries {
            match entry {
                Entry::Started(launch, at) => (replay.state.running, replay.started) = (Some(launch), at),
                Entry::Ended(exit) => {
                    replay.state.running = None;
                    replay.state.exits.push(exit);
                }
                Entry::Unstarted => replay.state.running = None,
                Entry::Settled(first_open) => replay.state.exits.retain(|exit| exit.launch >= first_open),
                Entry::Bound(..) => break,
            }
        }
        Ok(Some(replay))
    }

    pub fn lose_running_task(&mut self) {
        if let Some(launch) = self.state.running.take() {
            let exit = Exit::bare(launch, self.started, Outcome::Lost);
            self.state.exits.push(exit);
        }
    }
}
