//! A file's text, gzipped or not, within limits that hold for what it expands to.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use weir_protocol::limits::MAX_CONFIG_BYTES;
use weir_protocol::units::show_size;
use weir_protocol::{Code, Error};

/// A small gzip file can expand almost without end, so reading stops at these bounds.
const MAX_BYTES: u64 = 4 << 30;
const MAX_LINES: usize = 100_000_000;
/// A line is read whole, so this bounds the memory that a file with no line ends takes.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// The kind of a file must show within this much of it.
const HEAD_BYTES: u64 = 1 << 20;
/// Every gzip file begins with these bytes.
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub struct Text {
    path: PathBuf,
    head: Vec<u8>,
    rest: Box<dyn Read>,
    max_bytes: u64,
}

impl Text {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            let mut file = File::open(path)?;
            let magic = read_up_to(&mut file, 2)?;
            let is_gzip = magic == GZIP_MAGIC;
            let file = Cursor::new(magic).chain(file);
            let bytes: Box<dyn Read> = if is_gzip {
                Box::new(MultiGzDecoder::new(file))
            } else {
                Box::new(file)
            };
            let mut rest = DecodeReaderBytesBuilder::new()
                .utf8_passthru(true)
                .strip_bom(true)
                .build(bytes);
            let head = read_up_to(&mut rest, HEAD_BYTES)?;
            Ok(Self {
                path: path.into(),
                head,
                rest: Box::new(rest),
                max_bytes: MAX_BYTES,
            })
        };
        open().map_err(|cause| unreadable(path, cause))
    }

    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    pub fn head(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.head)
    }

    pub fn into_scenario(self) -> Result<String, Error> {
        let name = self.name();
        let limit = MAX_CONFIG_BYTES as u64;
        let bytes = read_up_to(Cursor::new(self.head).chain(self.rest), limit + 1)
            .map_err(|cause| unreadable(&self.path, cause))?;
        if bytes.len() as u64 > limit {
            let message = format!("{name} is larger than {}", show_size(limit));
            return Err(Error::new(
                Code::TooLarge,
                message,
                "list like jobs once, with `repeat`",
            ));
        }
        String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = valid.split(|&byte| byte == b'\n').count();
            Error::invalid(
                format!("{name}, line {line}: this is not UTF-8 text"),
                "save the file as UTF-8",
            )
        })
    }

    /// Calls `read` with each line and its number, and adds the file and the line to any error.
    /// Bytes that are not UTF-8 are replaced, since old logs have them in comments and job names,
    /// where they do no harm.
    pub fn for_each_line(
        self,
        mut read: impl FnMut(usize, &str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let name = self.name();
        let at = |number, error: Error| Error {
            message: format!("{name}, line {number}: {}", error.message),
            ..error
        };
        let mut reader = BufReader::with_capacity(1 << 16, Cursor::new(self.head).chain(self.rest));
        let mut bytes = Vec::new();
        let mut number = 0;
        let mut total = 0;
        loop {
            bytes.clear();
            let length = (&mut reader)
                .take(MAX_LINE_BYTES + 1)
                .read_until(b'\n', &mut bytes);
            let length = length.map_err(|cause| unreadable(&self.path, cause))? as u64;
            if length == 0 {
                return Ok(());
            }
            total += length;
            check_size(length, number + 1, total, self.max_bytes)
                .map_err(|error| at(number + 1, error))?;
            for line in lines(&String::from_utf8_lossy(&bytes)) {
                number += 1;
                read(number, line).map_err(|error| at(number, error))?;
            }
        }
    }
}

/// A line ends in LF, CRLF or CR.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines()
        .flat_map(|line| line.trim_end_matches('\r').split('\r'))
}

fn check_size(line_bytes: u64, lines: usize, bytes: u64, max_bytes: u64) -> Result<(), Error> {
    let shorter = "replay a shorter period";
    let (message, hint) = if line_bytes > MAX_LINE_BYTES {
        let hint = "check that this is the right file, and that its lines end in LF or CRLF";
        (
            format!("the line is longer than {}", show_size(MAX_LINE_BYTES)),
            hint,
        )
    } else if bytes > max_bytes {
        (
            format!("the text is larger than {}", show_size(max_bytes)),
            shorter,
        )
    } else if lines > MAX_LINES {
        (format!("there are more than {MAX_LINES} lines"), shorter)
    } else {
        return Ok(());
    };
    Err(Error::new(Code::TooLarge, message, hint))
}

fn read_up_to(reader: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    if cause.raw_os_error().is_some() {
        return Error::file("read", path, cause);
    }
    let message = format!(
        "{} is a damaged or incomplete gzip file: {cause}",
        path.display()
    );
    Error::invalid(message, "copy or compress it again")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_text_is_cut_off() {
        let text = Text {
            path: "log".into(),
            head: Vec::new(),
            rest: Box::new(io::repeat(b'\n')),
            max_bytes: 1024,
        };
        let error = text.for_each_line(|_, _| Ok(())).unwrap_err();
        assert_eq!(error.message, "log, line 1025: the text is larger than 1K");
    }
}
