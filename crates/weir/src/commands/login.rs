use std::io::{self, ErrorKind, IsTerminal, Read};
use std::path::Path;

use weir_client::{Client, Home, Remote};
use weir_console::failure::Outcome;
use weir_protocol::{Code, Error, text};

use crate::daemon::{Role, files, process};
use crate::show;

/// Far more than any token, and a bound on what is read from a file that was given by mistake.
const MAX_TOKEN_BYTES: usize = 64 << 10;

/// Use a cluster from a machine that is not part of it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir login                paste the token that `weir token issue` gave
  weir login < token.txt")]
pub struct Login {
    /// Other users of this machine can see an argument [default: read from standard input]
    token: Option<String>,
}

/// Forget the login. The token stays valid until it is revoked
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir logout")]
pub struct Logout {}

/// The argument, or for `-` standard input.
pub fn read_secret(argument: &str) -> Result<String, Error> {
    if argument != "-" {
        return Ok(argument.into());
    }
    let source: Box<dyn Read> = if io::stdin().is_terminal() {
        show::note("paste the token, and press Enter");
        let line = io::stdin().lines().next().and_then(Result::ok);
        Box::new(io::Cursor::new(line.unwrap_or_default()))
    } else {
        Box::new(io::stdin())
    };
    text::read(source, Path::new("standard input"), MAX_TOKEN_BYTES)
}

pub fn read_token(argument: &str) -> Result<Remote, Error> {
    let text = read_secret(argument)?;
    // The user may have pasted the whole line that was printed.
    Remote::from_token(text.split_once("--join").map_or(&text, |(_, token)| token))
}

impl Login {
    pub async fn run(self) -> Outcome {
        let home = Home::from_env()?;
        let mut remote = read_token(self.token.as_deref().unwrap_or("-"))?;
        let is_running = |role| process::find(role, &home).is_some();
        if is_running(Role::Both) || is_running(Role::Agent) {
            let message = format!(
                "commands would go to the cluster that runs in {}",
                home.path.display()
            );
            let hint = "stop it with `weir down`, or set WEIR_HOME";
            return Err(Error::new(Code::Conflict, message, hint).into());
        }
        remote.meet().await?;
        let cluster = Client::remote(remote.clone()).cluster().await?;
        files::prepare(&home)?;
        remote.save(&home.login())?;
        show::note(&format!(
            "logged in to {} as {}",
            remote.addresses[0], cluster.user
        ));
        Ok(0)
    }
}

impl Logout {
    pub fn run(self) -> Outcome {
        let path = Home::from_env()?.login();
        match std::fs::remove_file(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                show::note("you were not logged in")
            }
            removed => removed.map_err(|cause| Error::file("remove", path, cause))?,
        }
        Ok(0)
    }
}
