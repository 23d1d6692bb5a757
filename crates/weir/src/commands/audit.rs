use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::admin::{AuditEntry, AuditQuery};
use weir_protocol::limits::MAX_PAGE;

use crate::show::{self, Format};

/// List what administrators have done, oldest first
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir audit | grep token")]
pub struct Audit {
    #[command(flatten)]
    format: Format,
}

impl Audit {
    pub async fn run(self, mut client: Client) -> Outcome {
        let mut entries = Vec::<AuditEntry>::new();
        loop {
            let page = client
                .audit(&AuditQuery {
                    after: entries.last().map(|entry| entry.number),
                })
                .await?;
            let is_last = page.len() < MAX_PAGE;
            entries.extend(page);
            if is_last {
                break;
            }
        }
        let row = |entry: AuditEntry| [show::instant(entry.at), entry.user, entry.action];
        match self.format.json {
            true => show::json(&entries)?,
            false => show::table(
                Some(["TIME", "USER", "ACTION"]),
                entries.into_iter().map(row),
            )?,
        }
        Ok(0)
    }
}
