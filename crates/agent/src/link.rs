//! What the agent tells a supervisor. The supervisor answers in the manager's protocol, with batches of
//! `FromAgent`; its first batch on a connection is empty, and says that its journal is up to date.

use serde::{Deserialize, Serialize};
use tokio_util::codec::LengthDelimitedCodec;
use weir_api::agent::{GrantId, MAX_MESSAGE_BYTES, Order};
use weir_api::text::OsText;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub grant: GrantId,
    pub token: String,
    pub gpus: Vec<String>,
    pub reserves_memory: bool,
    pub node: String,
    pub incarnation: String,
    pub logs: OsText,
    pub open_files: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Bind(Binding),
    Order(Order),
    /// The manager has recorded every exit, so the journal can go.
    Release,
}

pub fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(MAX_MESSAGE_BYTES).new_codec()
}
