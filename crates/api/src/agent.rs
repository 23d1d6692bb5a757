//! The agent protocol. An agent dials the manager's WebSocket, and each message is a batch in MessagePack
//! with named fields, so that either side can gain fields without the other.

use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::text::OsText;
use crate::units::Micros;
use crate::{Error, JobId, Labels, Output, Resources};

pub const PATH: &str = "/v1/agent";
pub const VERSION: u32 = 1;
/// Every task has its grant's token in the first. A job manager also has it in the second, as its credentials.
pub const TASK_TOKEN_VARIABLE: &str = "WEIR_TASK_TOKEN";
pub const TOKEN_VARIABLE: &str = "WEIR_TOKEN";
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// WebSocket libraries default to 128 KiB, which is over a gigabyte for 10,000 agents.
pub const READ_BUFFER_BYTES: usize = 8 << 10;

pub type GrantId = u64;
/// Counts the launches into one grant.
pub type Launch = u32;
/// Pairs a question with its answer.
pub type CallId = u64;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(message).expect("protocol types always encode")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> std::io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(std::io::Error::other)
}

/// What a job's tasks have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub job: JobId,
    pub command: Vec<OsText>,
    pub folder: OsText,
    pub environment: Vec<OsText>,
    pub umask: Option<u32>,
    pub output: Output,
    pub many_tasks: bool,
    pub one_stream: bool,
    pub gang: Option<Gang>,
    pub time_limit: Option<Micros>,
    pub grace: Micros,
    /// A client feeds its input and reads its output as it comes.
    pub attached: bool,
    pub is_job_manager: bool,
}

/// How a gang's tasks find each other. A task's index is its rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gang {
    pub size: u32,
    /// Each once, in the order of the ranks.
    pub nodes: Vec<String>,
    pub address: String,
    pub port: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskSpec {
    pub launch: Launch,
    pub index: u32,
    pub attempt: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own: Option<Box<OwnCommand>>,
}

/// What a task from an outside job manager has in place of the program's. Such a task keeps its place in the
/// grant's queue however long the one before it takes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnCommand {
    pub command: Vec<OsText>,
    /// On top of the program's.
    pub environment: Vec<OsText>,
    pub time_limit: Option<Micros>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogId {
    pub job: JobId,
    pub index: u32,
    pub attempt: u32,
}

/// What is to happen inside a grant.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Runs tasks one after another, behind any already there. The first launch brings the program.
    Launch { program: Option<Arc<Program>>, tasks: Vec<TaskSpec> },
    /// Hands back the tasks that have not started.
    TakeBack,
    /// Hands those back too, signals the running task, and kills it after `grace` if that is set.
    /// With `only`, all of that applies to one launch.
    Stop { signal: i32, grace: Option<Micros>, only: Option<Launch> },
    /// Answers once the task's output past `offset` is in its file. With `wait`, there must be some first.
    Flush { call: CallId, launch: Launch, offset: u64, wait: bool },
    /// Answers once the task has taken the bytes.
    Input { call: CallId, offset: u64, bytes: Bytes, end: bool },
}

impl Order {
    /// The reports for an order that no grant was there to take.
    pub fn refusal(self, grant: GrantId) -> Option<FromAgent> {
        match self {
            Self::Launch { tasks, .. } => {
                let launches = tasks.iter().map(|task| task.launch).collect();
                Some(FromAgent::Unstarted { grant, launches, refused: true })
            }
            Self::Flush { call, .. } => Some(FromAgent::done(call)),
            Self::Input { call, .. } => Some(FromAgent::Answer { call, result: Err("no task runs".into()) }),
            Self::TakeBack | Self::Stop { .. } => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    Welcome(Result<(), Error>),
    Grant {
        grant: GrantId,
        resources: Resources,
        /// Proves to the manager that a caller runs in this grant.
        token: String,
    },
    /// Answers with the node's grants, as an encoded list of `NodeGrant`.
    List {
        call: CallId,
    },
    Order {
        grant: GrantId,
        order: Order,
    },
    Release {
        grant: GrantId,
    },
    /// Answers with the whole frames at `offset`, up to a megabyte or so.
    Read {
        call: CallId,
        log: LogId,
        offset: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    /// It was stopped to make room for another job (R6). Only the manager knows this.
    Evicted,
    /// It could not be started, or its output could not be kept.
    Fault {
        code: i32,
        cause: String,
    },
    /// Its node or its supervisor died, so how it ended is not known.
    Lost,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum KeptOutput {
    /// So short that the manager stores it, and no file is made.
    Inline(Bytes),
    /// On the node, with this many bytes.
    File(u64),
}

/// Sent only when every process of the task has gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub launch: Launch,
    pub started: Micros,
    pub ended: Micros,
    pub outcome: Outcome,
    /// It was told to stop before it ended, so even an exit code of 0 may not mean that its work is done.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<KeptOutput>,
}

/// All that a node knows of a grant. A launch that is neither here nor running never started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantState {
    pub grant: GrantId,
    pub exits: Vec<Exit>,
    pub running: Option<Launch>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub name: String,
    /// Changes when the node may have forgotten what it started, as after a reboot.
    pub incarnation: String,
    pub resources: Resources,
    pub labels: Labels,
    pub grants: Vec<GrantState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromAgent {
    Hello(Hello),
    Exit {
        grant: GrantId,
        exit: Exit,
    },
    /// These launches never started and never will. If `refused`, the grant will take no others.
    Unstarted {
        grant: GrantId,
        launches: Vec<Launch>,
        refused: bool,
    },
    /// The grant's supervisor died.
    Broken(GrantState),
    Answer {
        call: CallId,
        result: Result<Bytes, String>,
    },
}

impl FromAgent {
    pub fn done(call: CallId) -> Self {
        Self::Answer { call, result: Ok(Bytes::new()) }
    }
}
