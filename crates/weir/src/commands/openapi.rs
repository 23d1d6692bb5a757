use weir_console::failure::Outcome;

use crate::show;

/// Print the OpenAPI document of the HTTP API
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir openapi > weir.json")]
pub struct Openapi {}

impl Openapi {
    pub fn run(self) -> Outcome {
        show::json(&weir_manager::openapi())?;
        Ok(0)
    }
}
