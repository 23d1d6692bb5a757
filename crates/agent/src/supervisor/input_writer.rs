//! Feeds an attached task its standard input, one chunk at a time.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::{Buf, Bytes};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use weir_protocol::agent::CallId;

pub struct InputWriter {
    pipe: Option<File>,
    is_terminal: bool,
    /// How many bytes have been accepted, so that a chunk sent twice is written once.
    accepted: u64,
    pending: Bytes,
    /// The pending chunk is the last.
    ends: bool,
    /// The call that is answered once the pending chunk has been written.
    pub call: Option<CallId>,
}

impl InputWriter {
    /// Makes a pipe, and returns the supervisor's end and the task's.
    pub fn pipe() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok((
            Self::new(OwnedFd::from(writer).into(), false),
            reader.into(),
        ))
    }

    pub fn new(pipe: File, is_terminal: bool) -> Self {
        Self {
            pipe: Some(pipe),
            is_terminal,
            accepted: 0,
            pending: Bytes::new(),
            ends: false,
            call: None,
        }
    }

    pub fn accept(&mut self, offset: u64, bytes: Bytes, end: bool) {
        if offset == self.accepted && self.pending.is_empty() {
            self.accepted += bytes.len() as u64;
            self.pending = bytes;
            self.ends = end;
            // A terminal's input ends with Ctrl-D: once to finish a line, and once on an empty one.
            if end && self.is_terminal {
                self.pending = [&self.pending[..], b"\x04\x04"].concat().into();
            }
        }
    }

    /// The pipe, if there is something to write to it.
    pub fn wanted(&self) -> Option<BorrowedFd<'_>> {
        self.pipe
            .as_ref()
            .filter(|_| !self.pending.is_empty())
            .map(AsFd::as_fd)
    }

    /// Writes what the pipe will take. Returns the call once its chunk is through; a task that has
    /// closed its input leaves the call unanswered until it ends, so that no more is read for it.
    pub fn write(&mut self) -> Option<CallId> {
        while !self.pending.is_empty() {
            match self.pipe.as_mut()?.write(&self.pending) {
                Ok(length) => self.pending.advance(length),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return None,
                Err(_) => self.pipe = None,
            }
        }
        if self.ends {
            self.pipe = None;
        }
        self.call.take()
    }
}
