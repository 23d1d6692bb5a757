//! Keeps a task's output. The little that a short task prints stays in memory and goes with its exit, which
//! saves making a file.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use weir_api::agent::KeptOutput;
use weir_api::output::{Kind, MAX_FRAME_BYTES, push_frame};

const MAX_INLINE_BYTES: usize = 1 << 10;
/// How far an attached task may write ahead of its reader before it blocks, as it would on a pipe.
const WINDOW_BYTES: u64 = 8 << 20;

pub struct Capture {
    /// The writing ends stay open here, so that a task's exit wakes the supervisor once and not three times.
    pipes: [(Kind, PipeReader, PipeWriter); 2],
    path: PathBuf,
    file: Option<File>,
    unwritten: Vec<u8>,
    pub written: u64,
    /// How far the reader of an attached task has got.
    pub read_to: Option<u64>,
}

impl Capture {
    pub fn new(path: PathBuf, attached: bool) -> io::Result<Self> {
        let pipe = |kind| {
            let (reader, writer) = io::pipe()?;
            fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            io::Result::Ok((kind, reader, writer))
        };
        let pipes = [pipe(Kind::Stdout)?, pipe(Kind::Stderr)?];
        Ok(Self {
            pipes,
            path,
            file: None,
            unwritten: Vec::new(),
            written: 0,
            read_to: attached.then_some(0),
        })
    }

    pub fn task_ends(&self) -> [BorrowedFd<'_>; 2] {
        [self.pipes[0].2.as_fd(), self.pipes[1].2.as_fd()]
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
            push_frame(&mut self.unwritten, *kind, &buffer[..length]);
            more |= length == buffer.len();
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
