//! A batch script, and its `#SBATCH` lines.

use super::options::SBATCH;
use crate::fault::Fault;
use crate::getopt::Given;

/// Checks the script as Slurm does, and reads its options.
pub fn read(script: &[u8], ignore_pbs: bool) -> Result<Given, Fault> {
    if script.trim_ascii().is_empty() {
        return Err(Fault::error("Batch script is empty!"));
    } else if script.starts_with("\u{feff}".as_bytes()) {
        return Err(Fault::error("Batch script starts with a byte-order mark; save it without one."));
    } else if !script.starts_with(b"#!") {
        return Err(Fault::error("This does not look like a batch script.  The first")
            .and_error("line must start with #! followed by the path to an interpreter.")
            .and_error("For instance: #!/bin/sh"));
    } else if script.contains(&0) {
        return Err(Fault::error("The Slurm controller does not allow scripts that")
            .and_error("contain a NULL character '\\0'."));
    } else if script.windows(2).any(|pair| pair == b"\r\n") {
        return Err(Fault::error("Batch script contains DOS line breaks (\\r\\n)")
            .and_error("instead of expected UNIX line breaks (\\n)."));
    }
    let (text, mut arguments) = (String::from_utf8_lossy(script), Vec::new());
    for line in text.lines().take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#')) {
        match line.strip_prefix("#SBATCH") {
            Some(options) => arguments.extend(
                words(options)
                    .ok_or_else(|| Fault::fatal(&format!("Unmatched quote in the line: {line}")))?,
            ),
            None if !ignore_pbs && (line.starts_with("#PBS ") || line.starts_with("#BSUB ")) => {
                return Err(Fault::unsupported("A #PBS or #BSUB line, without --ignore-pbs,"));
            }
            None => {}
        }
    }
    let given = SBATCH.parse(arguments.into_iter().map(Into::into).collect())?;
    match given.words().first().map(String::as_str) {
        Some("hetjob" | "packjob") => Err(Fault::unsupported("A heterogeneous job")),
        Some(word) => {
            Err(Fault::error(format!("Invalid directive found in batch script: {word}")).with_code(255))
        }
        None => Ok(given),
    }
}

/// Unlike in a shell, `#` starts a comment even inside a word, and a backslash escapes even inside single quotes.
pub fn words(line: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut quote, mut chars) = (Vec::new(), None::<String>, None, line.chars());
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\\', _) => word.get_or_insert_default().extend(chars.next()),
            (_, Some(open)) if c == open => quote = None,
            ('"' | '\'', None) => (quote, word) = (Some(c), word.or(Some(String::new()))),
            ('#', None) => break,
            (_, None) if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}
