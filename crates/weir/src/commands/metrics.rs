use std::io::Write;

use weir_client::Client;
use weir_console::failure::Outcome;

/// Print the manager's metrics, as Prometheus reads them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir metrics | grep weir_group_quota")]
pub struct Metrics {}

impl Metrics {
    pub async fn run(self, mut client: Client) -> Outcome {
        std::io::stdout().write_all(&client.metrics().await?)?;
        Ok(0)
    }
}
