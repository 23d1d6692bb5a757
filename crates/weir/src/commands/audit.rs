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
            let after = entries.last().map(|entry| entry.number);
            let page = client.audit(&AuditQuery { after }).await?;
            let is_last = page.len() < MAX_PAGE;
            entries.extend(page);
            if is_last {
                break;
            }
        }
        let row = |entry: AuditEntry| [show::instant(entry.at), entry.user, entry.action];
        if self.format.json {
            show::json(&entries)?;
        } else {
            let header = ["TIME", "USER", "ACTION"];
            show::table(Some(header), entries.into_iter().map(row))?;
        }
        Ok(0)
    }
}
