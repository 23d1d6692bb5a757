//! A daemon's log, on standard error.

use tracing::Level;
use weir_api::Error;

pub fn start() -> Result<(), Error> {
    let setting =
        |name| std::env::var(name).ok().filter(|value| !value.is_empty()).map(|value| value.to_lowercase());
    let refuse =
        |name, choices| Error::invalid(format!("{name} is not one of its choices"), format!("use {choices}"));
    let level = setting("WEIR_LOG").map_or(Ok(Level::INFO), |level| level.parse());
    let level = level.map_err(|_| refuse("WEIR_LOG", "error, warn, info or debug"))?;
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    match setting("WEIR_LOG_FORMAT").as_deref() {
        None | Some("text") => log.init(),
        Some("json") => log.json().flatten_event(true).init(),
        Some(_) => return Err(refuse("WEIR_LOG_FORMAT", "text or json")),
    }
    Ok(())
}
