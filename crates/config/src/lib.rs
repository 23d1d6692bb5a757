//! Weir's TOML vocabulary, which the configuration and `weir quota` share, and the words for what core
//! decides.

mod config;
mod document;
mod source;
pub mod words;

pub use config::{Config, QuotaFile};
