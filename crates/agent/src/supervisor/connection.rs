//! The supervisor's end of its socket to the agent. The socket never blocks, so limits apply even
//! if the agent has stopped.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use bytes::{Buf, Bytes, BytesMut};
use nix::poll::{PollFd, PollFlags};
use serde::Serialize;
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};
use weir_protocol::agent::{decode, encode};

use crate::link::{Command, codec};

/// One read takes a usual batch of launches, and the loop goes round between the parts of a larger.
const READ_BYTES: usize = 16 << 10;

pub struct Connection {
    stream: UnixStream,
    codec: LengthDelimitedCodec,
    received: BytesMut,
    /// This buffer cannot grow far, as all that a supervisor sends is about orders that the agent
    /// has given.
    unsent: BytesMut,
}

impl Connection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            codec: codec(),
            received: BytesMut::new(),
            unsent: BytesMut::new(),
        })
    }

    pub fn interest(&self) -> PollFd<'_> {
        let mut events = PollFlags::POLLIN;
        events.set(PollFlags::POLLOUT, !self.unsent.is_empty());
        PollFd::new(self.stream.as_fd(), events)
    }

    /// Sends what it can of what is unsent, and reads once.
    pub fn exchange(&mut self) -> io::Result<Vec<Command>> {
        self.flush()?;
        let mut buffer = [0; READ_BYTES];
        match self.stream.read(&mut buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(length) => self.received.extend_from_slice(&buffer[..length]),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(cause),
        }
        let mut commands = Vec::new();
        while let Some(frame) = self.codec.decode(&mut self.received)? {
            commands.extend(decode::<Vec<Command>>(&frame)?);
        }
        Ok(commands)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.codec
            .encode(Bytes::from(encode(message)), &mut self.unsent)?;
        self.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match self.stream.write(&self.unsent) {
                Ok(length) => self.unsent.advance(length),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}
