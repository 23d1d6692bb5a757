//! The output of a step's task where it cannot go straight to its file: with `--label`, or with
//! `--unbuffered`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

/// A longer line is broken, so that a task that prints no newline does not fill the memory.
const LONGEST_LINE: u64 = 1 << 20;
/// Linux's default `pipe-max-size`. Whatever comes after that much is not from the tasks that have
/// ended.
const LARGEST_PIPE: usize = 1 << 20;
/// How soon a copier that has nothing to read notices that the tasks have ended.
const POLL_MILLIS: u8 = 200;

/// The threads that copy the tasks' output, one for each stream.
#[derive(Default)]
pub struct Copiers {
    threads: Vec<JoinHandle<()>>,
    tasks_have_ended: Arc<AtomicBool>,
}

impl Copiers {
    /// A stream for a task, which ends up in `to`. A program that writes to a terminal does not
    /// buffer whole blocks, which is how Slurm's `--unbuffered` works.
    pub fn stream(
        &mut self,
        mut to: File,
        label: Option<String>,
        is_terminal: bool,
    ) -> io::Result<Stdio> {
        let (reader, writer) = match (is_terminal, &label) {
            (true, _) => raw_terminal()?,
            (false, Some(_)) => {
                io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?
            }
            (false, None) => return Ok(to.into()),
        };
        let source = TaskOutput {
            from: reader.into(),
            have_ended: self.tasks_have_ended.clone(),
            left: LARGEST_PIPE,
        };
        self.threads.push(std::thread::spawn(move || {
            let mut source = BufReader::new(source);
            while let Some(part) = next_part(&mut source, label.as_deref()) {
                // The task must not be left blocked on a file that is full.
                let _ = to.write_all(&part);
            }
        }));
        Ok(writer.into())
    }

    /// Waits for the rest of the output. The tasks must have ended.
    pub fn finish(self) {
        self.tasks_have_ended.store(true, Ordering::Relaxed);
        for thread in self.threads {
            let _ = thread.join();
        }
    }
}

/// Opens a terminal that changes no byte, and returns the end to read and the end to write.
fn raw_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let ends = nix::pty::openpty(None, None)?;
    let mut modes = tcgetattr(&ends.slave)?;
    cfmakeraw(&mut modes);
    tcsetattr(&ends.slave, SetArg::TCSANOW, &modes)?;
    // Unlike the originals, the copies are not inherited by the tasks.
    Ok((ends.master.try_clone()?, ends.slave.try_clone()?))
}

/// With a label, returns one whole line behind that label, and otherwise whatever has come. An
/// error counts as the end, since that is how a terminal ends.
fn next_part(source: &mut BufReader<TaskOutput>, label: Option<&str>) -> Option<Vec<u8>> {
    let waiting = source
        .fill_buf()
        .ok()
        .filter(|waiting| !waiting.is_empty())?;
    let Some(label) = label else {
        let part = waiting.to_vec();
        source.consume(part.len());
        return Some(part);
    };
    let mut line = Vec::from(label);
    let _ = source.take(LONGEST_LINE).read_until(b'\n', &mut line);
    if !line.ends_with(b"\n") {
        line.push(b'\n');
    }
    Some(line)
}

/// A task's stream. Once the tasks have ended, the stream ends with what they wrote, though a
/// process that they left may hold it open.
struct TaskOutput {
    from: File,
    have_ended: Arc<AtomicBool>,
    /// How many more bytes are read once the tasks have ended.
    left: usize,
}

impl Read for TaskOutput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let have_ended = self.have_ended.load(Ordering::Relaxed);
            let timeout = if have_ended { 0 } else { POLL_MILLIS };
            let mut watched = [PollFd::new(self.from.as_fd(), PollFlags::POLLIN)];
            match poll(&mut watched, timeout) {
                Ok(1) if self.left > 0 => {
                    let length = self.from.read(buffer)?;
                    if have_ended {
                        self.left = self.left.saturating_sub(length);
                    }
                    return Ok(length);
                }
                Ok(_) if have_ended => return Ok(0),
                // A signal has come, or nothing has yet.
                _ => {}
            }
        }
    }
}
