//! What the agent tells a supervisor. The supervisor answers in the manager's protocol, with batches of
//! `FromAgent`; its first batch on a connection is empty, and says that its journal is up to date. Between batches
//! it may send `Unkept` output.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio_util::codec::LengthDelimitedCodec;
use weir_protocol::agent::{GrantId, LogId, MAX_MESSAGE_BYTES, Order};
use weir_protocol::text::OsText;

use crate::cgroups::Cgroup;
use crate::supervisor::Limits;

/// It is raised when supervisors learn something that tasks should not go without. Those of 0.1.0 count as 0.
pub const VERSION: u32 = 1;

/// A supervisor outlives upgrades, so a new field needs a default, and an old supervisor will not act on it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    /// In a journal, it is the supervisor's version, as one from before this field drops it.
    #[serde(default)]
    pub version: u32,
    pub grant: GrantId,
    #[serde(default)]
    pub host: Option<GrantId>,
    pub token: String,
    pub gpus: Vec<String>,
    #[serde(default)]
    pub has_own_gpus: bool,
    pub gpu_variables: Vec<(String, String)>,
    pub cgroup: Cgroup,
    pub limits: Limits,
    /// For a step, whether its host does.
    #[serde(default)]
    pub reserves_memory: bool,
    pub max_output: u64,
    #[serde(default)]
    pub max_output_per_user: u64,
    #[serde(default)]
    pub min_free_disk: u64,
    #[serde(default)]
    pub journal: OsText,
    pub only_user: Option<String>,
    pub lease: OsText,
    pub node: String,
    pub incarnation: String,
    pub logs: OsText,
    pub open_files: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Bind(Box<Binding>),
    Order(Order),
    /// Stops the running task, which fails for this cause.
    Fail(String),
    /// The manager has recorded every exit, so the journal can go.
    Release,
}

/// Frames of an attached task that are not in its file, for the agent to give to the task's reader.
#[derive(Debug, Serialize, Deserialize)]
pub struct Unkept {
    pub log: LogId,
    pub offset: u64,
    pub frames: Bytes,
}

pub fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder()
        .max_frame_length(MAX_MESSAGE_BYTES)
        .new_codec()
}
