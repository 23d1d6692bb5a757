//! A Weir configuration from Slurm's.

mod accounts;
mod cluster;

use std::path::{Path, PathBuf};

use weir_protocol::Error;
use weir_protocol::limits::MAX_CONFIG_BYTES;
use weir_protocol::text::{printable, read_file};

pub use self::accounts::Accounts;
pub use self::cluster::Cluster;

const DEEPEST_INCLUDE: usize = 8;

/// Each file is a slurm.conf or a dump of sacctmgr.
pub fn import(files: &[PathBuf]) -> Result<String, Error> {
    let (mut cluster, mut accounts) = (Cluster::default(), Accounts::default());
    for path in files {
        let mut lines = Vec::new();
        read_lines(path, DEEPEST_INCLUDE, &mut lines)?;
        let is_dump = lines
            .iter()
            .any(|(_, line)| Accounts::entry(line).is_some());
        for (place, line) in &lines {
            let taken = if is_dump {
                accounts.take(line)
            } else {
                cluster.take(line)
            };
            taken.map_err(|cause| {
                Error::invalid(
                    format!("{place}: {cause}"),
                    "give a slurm.conf, or the file from `sacctmgr dump`",
                )
            })?;
        }
        if lines.is_empty() {
            return Err(Error::invalid(
                format!("{} has no settings", path.display()),
                "check that it is the right file",
            ));
        }
    }
    Ok([cluster.to_toml(), accounts.to_toml()].concat())
}

/// Each with its file and number. Comments go, continued lines are joined, and included files are read.
fn read_lines(path: &Path, depth: usize, lines: &mut Vec<(String, String)>) -> Result<(), Error> {
    let mut begun = String::new();
    for (number, line) in (1..).zip(
        read_file(path, MAX_CONFIG_BYTES)?
            .replace("\r\n", "\n")
            .split(['\n', '\r']),
    ) {
        let line = if Accounts::entry(line).is_some() {
            line
        } else {
            line.split('#').next().unwrap_or_default()
        }
        .trim();
        begun += line.strip_suffix('\\').unwrap_or(line);
        if line.ends_with('\\') || begun.is_empty() {
            continue;
        }
        let (place, line) = (
            format!("{}, line {number}", path.display()),
            std::mem::take(&mut begun),
        );
        match line
            .split_once(char::is_whitespace)
            .filter(|(word, _)| word.eq_ignore_ascii_case("include"))
        {
            Some(_) if depth == 0 => {
                return Err(Error::invalid(
                    format!("{place}: files include each other"),
                    "remove the loop",
                ));
            }
            Some((_, name)) => {
                read_lines(&path.with_file_name("").join(name.trim()), depth - 1, lines)?
            }
            None => lines.push((place, line)),
        }
    }
    Ok(())
}

/// JSON's strings are TOML's too, and unlike its longer forms they serve as keys.
fn quoted(text: &str) -> String {
    serde_json::Value::from(printable(text).as_ref()).to_string()
}

fn comment(text: &str) -> String {
    format!("# {}\n", printable(text))
}
