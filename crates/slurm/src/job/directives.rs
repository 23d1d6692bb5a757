//! A batch script, and its `#SBATCH` lines.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::options::SBATCH;
use crate::fault::Fault;
use crate::getopt::Given;

/// Checks the script as Slurm does, and reads its options.
pub fn read(script: &[u8], ignore_pbs: bool) -> Result<Given, Fault> {
    if script.trim_ascii().is_empty() {
        return Err(Fault::error("Batch script is empty!"));
    } else if script.starts_with("\u{feff}".as_bytes()) {
        return Err(Fault::error(
            "Batch script starts with a byte-order mark; save it without one.",
        ));
    } else if !script.starts_with(b"#!") {
        return Err(
            Fault::error("This does not look like a batch script.  The first")
                .and_error("line must start with #! followed by the path to an interpreter.")
                .and_error("For instance: #!/bin/sh"),
        );
    } else if script.contains(&0) {
        return Err(
            Fault::error("The Slurm controller does not allow scripts that")
                .and_error("contain a NULL character '\\0'."),
        );
    } else if script.windows(2).any(|pair| pair == b"\r\n") {
        return Err(
            Fault::error("Batch script contains DOS line breaks (\\r\\n)")
                .and_error("instead of expected UNIX line breaks (\\n)."),
        );
    }
    let is_comment_or_blank =
        |line: &&[u8]| line.trim_ascii().first().is_none_or(|&first| first == b'#');
    let mut arguments = Vec::new();
    for line in script
        .split(|&byte| byte == b'\n')
        .take_while(is_comment_or_blank)
    {
        match line.strip_prefix(b"#SBATCH") {
            Some(options) => arguments.extend(words(options).ok_or_else(|| {
                Fault::fatal(&format!(
                    "Unmatched quote in the line: {}",
                    String::from_utf8_lossy(line)
                ))
            })?),
            None if !ignore_pbs && (line.starts_with(b"#PBS ") || line.starts_with(b"#BSUB ")) => {
                return Err(Fault::unsupported(
                    "A #PBS or #BSUB line, without --ignore-pbs,",
                ));
            }
            None => {}
        }
    }
    let given = SBATCH.parse(arguments)?;
    match given.words().first().map(String::as_str) {
        Some("hetjob" | "packjob") => Err(Fault::unsupported("A heterogeneous job")),
        Some(word) => Err(
            Fault::error(format!("Invalid directive found in batch script: {word}")).with_code(255),
        ),
        None => Ok(given),
    }
}

/// Unlike in a shell, `#` starts a comment even inside a word, and a backslash escapes even inside single quotes.
pub fn words(line: &[u8]) -> Option<Vec<OsString>> {
    let mut words = Vec::new();
    let mut word = None::<Vec<u8>>;
    let mut quote = None;
    let mut bytes = line.iter().copied();
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => word.get_or_insert_default().extend(bytes.next()),
            (_, Some(open)) if byte == open => quote = None,
            (b'"' | b'\'', None) => {
                quote = Some(byte);
                word.get_or_insert_default();
            }
            (b'#', None) => break,
            (_, None) if byte.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    words.extend(word);
    quote
        .is_none()
        .then(|| words.into_iter().map(OsString::from_vec).collect())
}
