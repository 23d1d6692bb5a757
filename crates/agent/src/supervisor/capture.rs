//! Keeps a task's output. The little that a short task prints stays in memory and goes with its exit, which
//! saves making a file.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use weir_api::TerminalSize;
use weir_api::agent::KeptOutput;
use weir_api::output::{CUT_NOTICE, Kind, MAX_FRAME_BYTES, push_frame};

const MAX_INLINE_BYTES: usize = 1 << 10;
/// How far an attached task may write ahead of its reader before it blocks, as it would on a pipe.
const WINDOW_BYTES: u64 = 8 << 20;

pub struct Capture {
    /// The writing ends stay open here, so that a task's exit wakes the supervisor once and not three times.
    pipes: Vec<(Kind, File, OwnedFd)>,
    is_terminal: bool,
    path: PathBuf,
    file: Option<File>,
    unwritten: Vec<u8>,
    pub written: u64,
    /// How far the reader of an attached task has got.
    read_to: Option<u64>,
    /// How much more of the task's output may be kept, and where in the file that ran out.
    room: u64,
    full_at: Option<u64>,
    pub is_cut: bool,
}

impl Capture {
    pub fn new(path: PathBuf, attached: bool, terminal: Option<TerminalSize>, room: u64) -> io::Result<Self> {
        let pipe =
            |kind| io::pipe().map(|(reader, writer)| (kind, OwnedFd::from(reader).into(), writer.into()));
        let pipes: Vec<(_, File, _)> = match terminal {
            None => vec![pipe(Kind::Stdout)?, pipe(Kind::Stderr)?],
            Some(_) => {
                let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
                let ours = openpt(flags)?;
                let theirs = unlockpt(&ours).and_then(|()| ioctl_tiocgptpeer(&ours, flags))?;
                vec![(Kind::Stdout, ours.into(), theirs)]
            }
        };
        pipes
            .iter()
            .try_for_each(|(_, reader, _)| fcntl(reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop))?;
        let (is_terminal, unwritten, read_to) = (terminal.is_some(), Vec::new(), attached.then_some(0));
        let this = Self {
            pipes,
            is_terminal,
            path,
            file: None,
            unwritten,
            written: 0,
            read_to,
            room,
            full_at: None,
            is_cut: false,
        };
        terminal.into_iter().for_each(|size| this.resize(size));
        Ok(this)
    }

    pub fn task_ends(&self) -> [BorrowedFd<'_>; 2] {
        [self.pipes[0].2.as_fd(), self.pipes[self.pipes.len() - 1].2.as_fd()]
    }

    /// Our end of the task's terminal, if it has one.
    pub fn terminal(&self) -> Option<&File> {
        self.is_terminal.then(|| &self.pipes[0].1)
    }

    pub fn resize(&self, TerminalSize { rows, columns }: TerminalSize) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        // The task may have hung the terminal up.
        let _ = self.terminal().map(|terminal| tcsetwinsize(terminal, size));
    }

    /// The reader of an attached task gets all its output. What is past the cap goes once that has read it.
    pub fn note_read(&mut self, offset: u64) {
        let Some(read_to) = &mut self.read_to else { return };
        *read_to = offset.max(*read_to);
        // It may yet ask for its last page again.
        let spent = self
            .full_at
            .map(|from| (from, read_to.saturating_sub(from + WINDOW_BYTES)))
            .filter(|&(_, length)| length > 0);
        if let Some(((from, length), file)) = spent.zip(self.file.as_ref()) {
            let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            self.is_cut |= fallocate(file, flags, from as i64, length as i64).is_ok();
        }
    }

    /// The pipes to read from, unless the reader is too far behind.
    pub fn wanted(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let has_room = self.read_to.is_none_or(|read_to| self.written < read_to.saturating_add(WINDOW_BYTES));
        self.pipes.iter().filter(move |_| has_room).map(|(_, reader, _)| reader.as_fd())
    }

    /// Reads each pipe once, and says whether there may be more.
    pub fn read(&mut self) -> bool {
        let mut buffer = [0; MAX_FRAME_BYTES];
        let mut more = false;
        for (kind, reader, _) in &mut self.pipes {
            let length = reader.read(&mut buffer).unwrap_or(0);
            let fitting = self.room.min(length as u64) as usize;
            self.room -= fitting as u64;
            if fitting < length && self.read_to.is_some() {
                self.full_at.get_or_insert(self.written + self.unwritten.len() as u64);
                push_frame(&mut self.unwritten, *kind, &buffer[..length]);
            } else {
                push_frame(&mut self.unwritten, *kind, &buffer[..fitting]);
                if fitting < length && !std::mem::replace(&mut self.is_cut, true) {
                    push_frame(
                        &mut self.unwritten,
                        Kind::Stderr,
                        format!("\nweir: {CUT_NOTICE}\n").as_bytes(),
                    );
                }
            }
            more |= length == buffer.len() || (self.is_terminal && length > 0);
        }
        more
    }

    /// Writes to the file what is in memory, if told to or if it is too much to keep there.
    pub fn store(&mut self, force: bool) -> io::Result<()> {
        if self.unwritten.is_empty()
            || !(force || self.file.is_some() || self.unwritten.len() > MAX_INLINE_BYTES)
        {
            return Ok(());
        }
        let result = self.append();
        self.unwritten.clear();
        result
    }

    fn append(&mut self) -> io::Result<()> {
        let mut file = match self.file.take() {
            Some(file) => file,
            None if self.written > 0 => return Err(io::Error::other("an earlier write failed")),
            None => {
                self.path.parent().map(fs::create_dir_all).transpose()?;
                File::create(&self.path)?
            }
        };
        file.write_all(&self.unwritten)?;
        self.written += self.unwritten.len() as u64;
        self.file = Some(file);
        Ok(())
    }

    pub fn into_kept(self) -> Option<KeptOutput> {
        match self.written {
            0 => (!self.unwritten.is_empty()).then(|| KeptOutput::Inline(self.unwritten.into())),
            bytes => Some(KeptOutput::File(bytes)),
        }
    }
}
