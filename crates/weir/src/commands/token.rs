use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::admin::{self, Issue};
use weir_protocol::units::{self, Micros};

use crate::show::{self, Format};

/// Issue, list and revoke tokens for machines and users
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir token join                     prints the line that adds a machine
  weir token issue ana --for 30d      prints a token for `weir login`
  weir token revoke 3fa85f6457b2")]
pub struct Token {
    #[command(subcommand)]
    subcommand: Subcommand,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    /// Print a line that adds machines. Whoever has it can act as any user
    Join {
        /// The machines serve only this user, and vouch for nobody else
        #[arg(long)]
        user: Option<String>,
        /// How long it is valid [default: 1d]
        #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_duration)]
        valid_for: Option<Micros>,
        #[command(flatten)]
        format: Format,
    },
    /// Print a token with which a user logs in
    Issue {
        /// Their name on the nodes
        user: String,
        /// How long it is valid [default: 90d]
        #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_duration)]
        valid_for: Option<Micros>,
        #[command(flatten)]
        format: Format,
    },
    /// List the valid tokens, with the nodes' own
    List {
        #[command(flatten)]
        format: Format,
    },
    /// Make a token void at once
    Revoke {
        /// As `weir token list` shows it
        id: String,
    },
}

impl Token {
    pub async fn run(self, mut client: Client) -> Outcome {
        match self.subcommand {
            Subcommand::Join {
                user,
                valid_for,
                format,
            } => {
                let request = Issue {
                    join: true,
                    user,
                    valid_for: valid_for.map(units::seconds),
                };
                issue(&mut client, &request, &format).await
            }
            Subcommand::Issue {
                user,
                valid_for,
                format,
            } => {
                let request = Issue {
                    join: false,
                    user: Some(user),
                    valid_for: valid_for.map(units::seconds),
                };
                issue(&mut client, &request, &format).await
            }
            Subcommand::List { format } => list(client.tokens().await?, &format),
            Subcommand::Revoke { id } => {
                client.revoke_token(&id).await?;
                Ok(0)
            }
        }
    }
}

async fn issue(client: &mut Client, request: &Issue, format: &Format) -> Outcome {
    let issued = client.issue_token(request).await?;
    if format.json {
        show::json(&issued)?;
        return Ok(0);
    }
    let until = issued
        .about
        .expires_at
        .map(show::instant)
        .unwrap_or_default();
    show::note(&format!("token {} is valid until {until}", issued.about.id));
    if request.join {
        show::line(&format!("weir agent --join {}", issued.token))?;
    } else {
        show::line(&issued.token)?;
    }
    Ok(0)
}

fn list(tokens: Vec<admin::Token>, format: &Format) -> Outcome {
    let row = |token: admin::Token| {
        let node = token.node.unwrap_or_default();
        let user = token.user.unwrap_or_default();
        [
            token.id,
            token.kind.name().into(),
            node,
            user,
            token.issued_by,
            token.expires_at.map_or("never".into(), show::instant),
        ]
    };
    if format.json {
        show::json(&tokens)?;
    } else {
        let header = ["ID", "KIND", "NODE", "USER", "ISSUED BY", "EXPIRES"];
        show::table(Some(header), tokens.into_iter().map(row))?;
    }
    Ok(0)
}
