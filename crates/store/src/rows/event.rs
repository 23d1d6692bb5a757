//! The rows of what outside job managers are told.

use serde::{Deserialize, Serialize};
use weir_protocol::agent::GrantId;
use weir_protocol::grants::{
    Ended, Event, Exited, Grant, Recall, ReleaseCause, Released, TaskInGrant,
};
use weir_protocol::{Reason, Resources, State};

use super::format::{self, stored_as};

stored_as! {
    Event => EventRow,
    Grant => GrantedRow,
    TaskInGrant => TaskInGrantRow,
    Exited => ExitedRow,
    Recall => RecallRow,
    Released => ReleasedRow,
    Ended => EndedRow,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Event", tag = "type", rename_all = "snake_case")]
enum EventRow {
    Granted(#[serde(with = "format")] Grant),
    Launched(#[serde(with = "format")] TaskInGrant),
    Exited(#[serde(with = "format")] Exited),
    Unstarted(#[serde(with = "format")] TaskInGrant),
    Recalled(#[serde(with = "format")] Recall),
    Released(#[serde(with = "format")] Released),
    Ended(#[serde(with = "format")] Ended),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Grant")]
struct GrantedRow {
    id: GrantId,
    request: String,
    node: String,
    resources: Resources,
    ends_at: Option<f64>,
    deadline: Option<f64>,
    returned: bool,
    #[serde(with = "format")]
    tasks: Vec<TaskInGrant>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "TaskInGrant")]
struct TaskInGrantRow {
    task: u32,
    name: Option<String>,
    grant: GrantId,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Exited")]
struct ExitedRow {
    task: u32,
    name: Option<String>,
    grant: GrantId,
    #[serde(with = "format")]
    state: State,
    exit_code: Option<i32>,
    #[serde(default, with = "format")]
    reason: Option<Reason>,
    started_at: f64,
    ended_at: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Recall")]
struct RecallRow {
    request: String,
    grants: Vec<GrantId>,
    deadline: f64,
    forced: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Released")]
struct ReleasedRow {
    grant: GrantId,
    #[serde(with = "format")]
    cause: ReleaseCause,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Ended")]
struct EndedRow {
    #[serde(with = "format")]
    state: State,
    #[serde(default, with = "format")]
    reason: Option<Reason>,
}
