use std::io::{self, ErrorKind, IsTerminal, Read};
use std::path::Path;

use weir_client::{Client, Home, Remote};
use weir_console::failure::Outcome;
use weir_protocol::{Code, Error, text};

use crate::daemon::{Role, files, lock};
use crate::show;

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
        Box::new(io::Cursor::new(
            io::stdin()
                .lines()
                .next()
                .and_then(Result::ok)
                .unwrap_or_default(),
        ))
    } else {
        Box::new(io::stdin())
    };
    text::read(source, Path::new("standard input"), MAX_TOKEN_BYTES)
}

pub fn read_token(argument: &str) -> Result<Remote, Error> {
    let text = read_secret(argument)?;
    // It may be the whole line that was printed.
    Remote::from_token(text.split_once("--join").map_or(&text, |(_, token)| token))
}

impl Login {
    pub async fn run(self) -> Outcome {
        let (home, mut remote) = (
            Home::from_env()?,
            read_token(self.token.as_deref().unwrap_or("-"))?,
        );
        if [Role::Both, Role::Agent]
            .into_iter()
            .any(|role| lock::running(role, &home).is_some())
        {
            let message = format!(
                "commands would go to the cluster that runs in {}",
                home.path.display()
            );
            return Err(Error::new(
                Code::Conflict,
                message,
                "stop it with `weir down`, or set WEIR_HOME",
            )
            .into());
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
