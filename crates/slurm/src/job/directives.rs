//! A batch script, and its `#SBATCH` lines.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::options::SBATCH;
use crate::error::{BAD_OPTION, SlurmError};
use crate::getopt::Options;

/// Checks the script as Slurm does, and in Slurm's words.
fn check_script(script: &[u8]) -> Result<(), SlurmError> {
    if script.trim_ascii().is_empty() {
        return Err(SlurmError::error("Batch script is empty!"));
    }
    if script.starts_with("\u{feff}".as_bytes()) {
        return Err(SlurmError::error(
            "Batch script starts with a byte-order mark; save it without one.",
        ));
    }
    if !script.starts_with(b"#!") {
        return Err(
            SlurmError::error("This does not look like a batch script.  The first")
                .and_error("line must start with #! followed by the path to an interpreter.")
                .and_error("For instance: #!/bin/sh"),
        );
    }
    if script.contains(&0) {
        return Err(
            SlurmError::error("The Slurm controller does not allow scripts that")
                .and_error("contain a NULL character '\\0'."),
        );
    }
    if script.windows(2).any(|pair| pair == b"\r\n") {
        return Err(
            SlurmError::error("Batch script contains DOS line breaks (\\r\\n)")
                .and_error("instead of expected UNIX line breaks (\\n)."),
        );
    }
    Ok(())
}

/// Checks a script, and reads the options in its `#SBATCH` lines.
pub fn read(script: &[u8], ignore_pbs: bool) -> Result<Options, SlurmError> {
    check_script(script)?;
    let is_comment_or_blank =
        |line: &&[u8]| line.trim_ascii().first().is_none_or(|&first| first == b'#');
    let mut arguments = Vec::new();
    let lines = script.split(|&byte| byte == b'\n');
    for line in lines.take_while(is_comment_or_blank) {
        if let Some(directive) = line.strip_prefix(b"#SBATCH") {
            let Some(words) = words(directive) else {
                let line = String::from_utf8_lossy(line);
                return Err(SlurmError::fatal(&format!(
                    "Unmatched quote in the line: {line}"
                )));
            };
            arguments.extend(words);
        } else if !ignore_pbs && (line.starts_with(b"#PBS ") || line.starts_with(b"#BSUB ")) {
            return Err(SlurmError::unsupported(
                "A #PBS or #BSUB line, without --ignore-pbs,",
            ));
        }
    }
    let options = SBATCH.parse(arguments)?;
    match options.operand_texts().first().map(String::as_str) {
        Some("hetjob" | "packjob") => Err(SlurmError::unsupported("A heterogeneous job")),
        Some(word) => Err(SlurmError::error(format!(
            "Invalid directive found in batch script: {word}"
        ))
        .with_code(BAD_OPTION)),
        None => Ok(options),
    }
}

/// Splits a line into words, or returns `None` if a quote is not closed. Unlike in a shell, `#`
/// starts a comment even inside a word, and a backslash escapes even inside single quotes.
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
    if quote.is_some() {
        return None;
    }
    Some(words.into_iter().map(OsString::from_vec).collect())
}
