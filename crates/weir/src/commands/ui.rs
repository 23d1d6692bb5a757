use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::LinkWanted;

use crate::show::{self, Format};

/// Print a link that opens the dashboard in a browser, logged in as you
#[derive(clap::Args)]
#[command(after_help = "Examples:
  xdg-open \"$(weir ui)\"
  weir ui --network         on the manager's machine, for a browser on another")]
pub struct Ui {
    /// Link to the manager's network address, and not to 127.0.0.1
    #[arg(long)]
    network: bool,
    #[command(flatten)]
    format: Format,
}

impl Ui {
    pub async fn run(self, mut client: Client) -> Outcome {
        let wanted = LinkWanted {
            network: self.network,
        };
        let link = client.dashboard_link(&wanted).await?;
        if self.format.json {
            show::json(&link)?;
            return Ok(0);
        }
        show::note(&format!(
            "this link works once, within {}",
            show::span(link.valid_for)
        ));
        if let Some(fingerprint) = link.fingerprint {
            show::note(&format!(
                "your browser will not know the certificate; its SHA-256 must be {fingerprint}"
            ));
        } else if let Some(rest) = link.url.strip_prefix("http://127.0.0.1:")
            && let Some((port, _)) = rest.split_once('/')
            && std::env::var_os("SSH_CONNECTION").is_some()
        {
            show::note(&format!(
                "from your own machine, reach it through `ssh -L {port}:127.0.0.1:{port}`"
            ));
        }
        show::line(&link.url)?;
        Ok(0)
    }
}
