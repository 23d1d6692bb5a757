//! The agent's end of one supervisor.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream as BlockingStream};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::codec::Framed;
use weir_api::agent::{FromAgent, decode, encode_in_parts};

use crate::folder::Folder;
use crate::link::{Command, codec};
use crate::supervisor;

pub type SlotId = u64;
type Connection = Framed<UnixStream, tokio_util::codec::LengthDelimitedCodec>;

pub enum Event {
    Reports(Vec<FromAgent>),
    Woke(SlotId),
    Died(SlotId),
}

/// Dropping it hangs up, and a supervisor with no task then exits.
pub struct Slot {
    /// The manager bounds this queue: it sends a grant only a few tasks ahead.
    commands: mpsc::UnboundedSender<Command>,
}

impl Slot {
    /// Starts a supervisor, with its listening socket as standard input and its journal as standard output.
    pub fn start(folder: &Folder, id: SlotId) -> io::Result<Connection> {
        let journal = File::options().create_new(true).append(true).open(folder.journal(id))?;
        let listener = UnixListener::bind(folder.socket(id))?;
        let stream = BlockingStream::connect(folder.socket(id))?;
        // This path holds even after the program's file has been replaced by an upgrade.
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0(supervisor::NAME).env_clear().current_dir("/");
        command.stdin(OwnedFd::from(listener)).stdout(journal).stderr(folder.supervisor_log()?).spawn()?;
        stream.set_nonblocking(true)?;
        Ok(Framed::new(UnixStream::from_std(stream)?, codec()))
    }

    /// Dials a supervisor from an earlier connection, if it still lives. It greets once it has let go of that.
    pub async fn dial(folder: &Folder, id: SlotId) -> io::Result<Option<Connection>> {
        match UnixStream::connect(folder.socket(id)).await {
            Err(cause)
                if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) =>
            {
                Ok(None)
            }
            stream => Ok(Some(Framed::new(stream?, codec()))),
        }
    }

    /// Says whether it did, and did not exit instead.
    pub async fn greeting(connection: &mut Connection) -> bool {
        matches!(connection.next().await, Some(Ok(_)))
    }

    /// With `is_stuck`, its greeting is yet to come.
    pub fn serve(
        id: SlotId,
        connection: Connection,
        is_stuck: bool,
        events: mpsc::Sender<Event>,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let (commands, mut queue) = mpsc::unbounded_channel();
        let (mut sink, mut stream) = connection.split();
        let write = async move {
            let mut batch = Vec::new();
            while queue.recv_many(&mut batch, usize::MAX).await > 0 {
                // If it has died, the reader says so.
                for part in encode_in_parts(&batch) {
                    let _ = sink.send(Bytes::from(part)).await;
                }
                batch.clear();
            }
        };
        let read = async move {
            if is_stuck && matches!(stream.next().await, Some(Ok(_))) {
                let _ = events.send(Event::Woke(id)).await;
            }
            while let Some(Ok(reports)) = stream.next().await.map(|frame| decode(&frame?)) {
                let _ = events.send(Event::Reports(reports)).await;
            }
            let _ = events.send(Event::Died(id)).await;
        };
        tasks.spawn(async move {
            tokio::select! {
                () = write => {}
                () = read => {}
            }
        });
        Self { commands }
    }

    pub fn send(&self, command: Command) {
        // If it has died, its journal will show what it never started.
        let _ = self.commands.send(command);
    }
}
