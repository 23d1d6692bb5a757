//! Weir's TOML vocabulary, which the configuration, `weir quota` and scenarios share, and the words for what core
//! decides.

mod config;
mod document;
mod scenario;
mod source;
pub mod words;

pub use config::{Config, QuotaFile, weight};
pub use scenario::{Scenario, ScenarioJob, ScenarioNode, load_for_replay};
