//! The placeholders in `--output` patterns and `--each-line` commands.

use crate::text::OsText;
use crate::{Error, JobId};

/// An argument that is exactly this is replaced by the task's line.
pub const LINE_PLACEHOLDER: &str = "{}";

#[derive(Debug, Default)]
pub struct PatternValues<'a> {
    pub job: JobId,
    pub task: u32,
    pub attempt: u32,
    pub node: &'a str,
}

/// The path that a pattern names, and whether each task has its own.
pub fn expand_pattern(pattern: &OsText, values: &PatternValues) -> Result<(OsText, bool), Error> {
    let mut path = Vec::new();
    let mut names_task = false;
    let mut bytes = pattern.0.iter().copied();
    while let Some(byte) = bytes.next() {
        if byte != b'%' {
            path.push(byte);
            continue;
        }
        let value = match bytes.next() {
            Some(b'%') => "%".into(),
            Some(b'j' | b'A') => values.job.to_string(),
            Some(b't' | b'a') => {
                names_task = true;
                values.task.to_string()
            }
            Some(b'r') => values.attempt.to_string(),
            Some(b'N') => values.node.into(),
            _ => {
                let message = format!(
                    "the output pattern `{}` has an unknown placeholder",
                    pattern.lossy()
                );
                return Err(Error::invalid(
                    message,
                    "use %j (job), %t (task), %r (attempt), %N (node) or %%",
                ));
            }
        };
        path.extend(value.bytes());
    }
    Ok((OsText(path), names_task))
}
