//! The supervisor's end of its socket to the agent.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use bytes::BytesMut;
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};
use weir_api::agent::{FromAgent, decode, encode};

use crate::link::{Command, codec};

pub struct Connection {
    stream: UnixStream,
    codec: LengthDelimitedCodec,
    received: BytesMut,
}

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, codec: codec(), received: BytesMut::new() }
    }

    /// Reads once, so the socket must be ready.
    pub fn receive(&mut self) -> io::Result<Vec<Command>> {
        let mut buffer = [0; 16 << 10];
        match self.stream.read(&mut buffer)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            length => self.received.extend_from_slice(&buffer[..length]),
        }
        let mut commands = Vec::new();
        while let Some(frame) = self.codec.decode(&mut self.received)? {
            commands.extend(decode::<Vec<Command>>(&frame)?);
        }
        Ok(commands)
    }

    pub fn send(&mut self, reports: &[FromAgent]) -> io::Result<()> {
        let mut frame = BytesMut::new();
        self.codec.encode(bytes::Bytes::from(encode(&reports)), &mut frame)?;
        self.stream.write_all(&frame)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
