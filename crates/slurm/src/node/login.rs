//! The variables that a login on this node would set. As in Slurm, a script gets them with
//! `--get-user-env`, and when `--export` holds back its submitter's: that is how it still finds
//! `module`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::job::export::DEFAULT_PATH;

/// A profile that sets up conda from NFS takes seconds. One that takes longer than this is waiting
/// for something.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// The standard library cannot wait for a child with a timeout, so the shell is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The shell prints this line between whatever its profile prints and the variables.
const MARK: &str = "WEIR_LOGIN_VARIABLES";
/// Linux would start no program with a larger environment.
const MAX_OUTPUT_BYTES: u64 = 2 << 20;
/// These variables describe the login shell itself, and not the user's environment.
const OF_THE_SHELL: [&str; 4] = ["_", "OLDPWD", "PWD", "SHLVL"];

/// Adds to the command the login's variables that the job does not set itself.
pub fn add_to(command: &mut Command) -> io::Result<()> {
    let output = ask_login_shell()?;
    let mark = format!("{MARK}\n");
    let start = output
        .windows(mark.len())
        .position(|window| window == mark.as_bytes());
    let start = start.ok_or_else(|| io::Error::other("the login shell did not run a command"))?;
    for entry in output[start + mark.len()..].split(|&byte| byte == 0) {
        let Some(at) = entry.iter().position(|&byte| byte == b'=') else {
            continue;
        };
        let name = OsStr::from_bytes(&entry[..at]);
        let value = OsStr::from_bytes(&entry[at + 1..]);
        let own = std::env::var_os(name);
        if own.is_none() && !OF_THE_SHELL.iter().any(|skipped| name == *skipped) {
            command.env(name, value);
        } else if name == "PATH"
            && let Some(own) = own
        {
            command.env(name, merged_path(&own, value));
        }
    }
    Ok(())
}

/// The login's folders go before the usual ones that sbatch puts in for a PATH that is not
/// exported.
fn merged_path(own: &OsStr, login: &OsStr) -> OsString {
    let Some(first) = own.as_bytes().strip_suffix(DEFAULT_PATH.as_bytes()) else {
        return own.into();
    };
    [
        OsStr::from_bytes(first),
        login,
        ":".as_ref(),
        DEFAULT_PATH.as_ref(),
    ]
    .into_iter()
    .collect()
}

fn ask_login_shell() -> io::Result<Vec<u8>> {
    let shell = std::env::var_os("SHELL").unwrap_or("/bin/sh".into());
    // Every shell takes a name that starts with a dash to mean a login.
    let mut name = OsString::from("-");
    name.push(Path::new(&shell).file_name().unwrap_or_default());
    let identity = ["HOME", "USER", "LOGNAME", "SHELL"]
        .into_iter()
        .filter_map(|name| Some((name, std::env::var_os(name)?)));
    // A pipe would be held open by a daemon that the profile starts.
    let mut output = File::from(memfd_create("login", MemfdFlags::CLOEXEC)?);
    let mut child = Command::new(&shell)
        .arg0(name)
        .args(["-c", &format!("echo {MARK}; /usr/bin/env -0")])
        .env_clear()
        .envs(identity)
        .env("PATH", DEFAULT_PATH)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(Stdio::null())
        .spawn()?;
    let began = Instant::now();
    while child.try_wait()?.is_none() {
        if began.elapsed() > LOGIN_TIMEOUT {
            child.kill()?;
            return Err(io::Error::other(format!(
                "the login shell did not end within {LOGIN_TIMEOUT:?}"
            )));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}
