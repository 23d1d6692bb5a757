//! What the store holds. These types are its format: see `migrate.rs`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rangemap::RangeSet;
use rusqlite::ToSql;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weir_core::{NodeId, RequestId, SavedWait};
use weir_protocol::agent::{
    Condition, GROUP_VARIABLE, GrantId, KeptOutput, Launch, Outcome, Program, STEP_VARIABLE,
};
use weir_protocol::grants::{ReleaseCause, Request};
use weir_protocol::text::OsText;
use weir_protocol::units::Micros;
use weir_protocol::{
    Action, Array, Gate, JobId, Labels, Output, Reason, Resources, Run, State, TaskAction,
    TerminalSize, Usage, Within, Wrapped,
};

use super::Work;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub next_job: JobId,
    pub next_grant: u64,
}

/// Most fields have their defaults, and reading fewer makes a list of jobs quicker.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What never changes about a job.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    pub user: String,
    pub group: String,
    pub name: String,
    pub command: Vec<OsText>,
    pub folder: OsText,
    pub umask: Option<u32>,
    pub resources: Resources,
    pub labels: Labels,
    pub time_limit: Option<Micros>,
    pub array: Option<Array>,
    /// Its tasks start together, and `array` numbers them from 0.
    pub gang: bool,
    pub preemptible: bool,
    pub one_stream: bool,
    pub after: Vec<JobId>,
    pub priority: i32,
    pub retries: u32,
    pub output: Output,
    pub attached: bool,
    pub submitted_at: Micros,
    pub job_manager: bool,
    pub terminal: Option<TerminalSize>,
    /// Set if an outside job manager opened it.
    pub lease: Option<Micros>,
    /// The job whose task opened it.
    pub parent: Option<JobId>,
    pub nodes: Vec<String>,
    pub led: bool,
    pub numbered: bool,
    pub gate: Option<Box<Gate>>,
    pub within: Option<Within>,
    pub tags: Labels,
    pub memo: String,
    pub no_requeue: bool,
    pub wraps: Option<Box<Wrapped>>,
}

/// The facts that a brief list shows. Passing over the rest is quicker than reading them.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BriefFacts {
    user: String,
    group: String,
    name: String,
    array: Option<Array>,
    gang: bool,
    submitted_at: Micros,
    lease: Option<Micros>,
    tags: Labels,
}

impl From<BriefFacts> for Facts {
    fn from(
        BriefFacts {
            user,
            group,
            name,
            array,
            gang,
            submitted_at,
            lease,
            tags,
        }: BriefFacts,
    ) -> Self {
        Self {
            user,
            group,
            name,
            array,
            gang,
            submitted_at,
            lease,
            tags,
            ..Self::default()
        }
    }
}

impl Facts {
    pub fn task_count(&self) -> u32 {
        self.array.as_ref().map_or(1, Array::count)
    }

    pub fn index_at(&self, position: u32) -> u32 {
        self.array
            .as_ref()
            .map_or(position, |array| array.index_at(position))
    }

    pub fn position_of(&self, index: u32) -> Option<u32> {
        self.array
            .as_ref()
            .map_or((index == 0 && !self.is_opened()).then_some(0), |array| {
                array.position_of(index)
            })
    }

    pub fn is_opened(&self) -> bool {
        self.lease.is_some()
    }

    pub fn program(&self, job: JobId, work: &Work, grace: Micros) -> Program {
        let many_tasks = (self.task_count() > 1 && !self.led) || self.is_opened();
        let step = self
            .within
            .and_then(|within| within.step)
            .map(|step| format!("{STEP_VARIABLE}={step}\0"));
        let added = format!(
            "{GROUP_VARIABLE}={}\0{}",
            self.group,
            step.unwrap_or_default()
        );
        let environment = [&work.environment.block, added.as_bytes()].concat().into();
        Program {
            run: Run {
                command: self.command.clone(),
                folder: self.folder.clone(),
                umask: self.umask,
                output: self.output.clone(),
                one_stream: self.one_stream,
                time_limit: self.time_limit.map(weir_protocol::units::seconds),
                terminal: self
                    .terminal
                    .filter(|_| self.attached && !many_tasks && self.output == Output::Kept),
            },
            job,
            environment,
            many_tasks,
            gang: None,
            grace,
            attached: self.attached && !many_tasks,
            is_job_manager: self.job_manager,
            user: self.user.clone(),
        }
    }
}

/// One attempt at the task at one position of a job. Attempts count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(u32, u32)", into = "(u32, u32)")]
pub struct TaskId {
    pub position: u32,
    pub attempt: u32,
}

impl From<(u32, u32)> for TaskId {
    fn from((position, attempt): (u32, u32)) -> Self {
        Self { position, attempt }
    }
}

impl From<TaskId> for (u32, u32) {
    fn from(task: TaskId) -> Self {
        (task.position, task.attempt)
    }
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub state: State,
    /// The first position that has never been launched.
    pub next: u32,
    /// Retries, and launches that were handed back. They go before `next`.
    pub again: BTreeSet<TaskId>,
    /// Positions from `next` on that were cancelled one by one.
    pub skipped: RangeSet<u32>,
    /// Launched tasks that their owner has stopped, by position, and how.
    pub stopping: BTreeMap<u32, TaskAction>,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
    pub held: bool,
    /// Only an administrator may release it.
    pub held_by_admin: bool,
    pub is_past_gate: bool,
    /// What its gate waits for can no longer happen. The jobs that showed it may since have been purged.
    pub is_gate_hopeless: bool,
    /// How often each unfinished task has been evicted, as that uses up no retry. A gang counts at 0.
    pub evictions: BTreeMap<u32, u32>,
    pub round: Round,
    /// Input cannot be given twice, so a task that has had any does not run again.
    pub took_input: bool,
    /// How it was told to stop, if it was.
    pub stop: Option<Action>,
    pub exit_code: Option<i32>,
    pub reason: Option<Reason>,
    pub started_at: Option<Micros>,
    pub ended_at: Option<Micros>,
    pub usage: Usage,
    pub dialogue: Dialogue,
}

impl Progress {
    /// Whether a submitted job of this many tasks could have got here. The engine's sums count on it.
    pub fn is_possible_with(&self, tasks: u32) -> bool {
        let ended: u64 = [self.succeeded, self.failed, self.cancelled]
            .map(u64::from)
            .iter()
            .sum();
        let is_a_task = |task: &TaskId| task.position < tasks && task.attempt > 0;
        ended <= tasks.into() && self.next <= tasks && self.again.iter().all(is_a_task)
    }
}

/// Where things stand with an outside job manager.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dialogue {
    pub events: u64,
    /// The grant in which the job manager runs.
    pub manager: Option<GrantId>,
    /// That task has ended, and no other has taken the job over.
    pub is_orphaned: bool,
    /// The state in which the job will end, once its grants have gone.
    pub ending: Option<State>,
}

/// One of a job's requests. The built-in job manager makes only part 0, and outside ones count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "RequestId", into = "RequestId")]
pub struct Part {
    pub job: JobId,
    pub number: u16,
}

impl Part {
    const JOB_BITS: u32 = 48;

    pub fn is_outside(self) -> bool {
        self.number > 0
    }
}

impl From<RequestId> for Part {
    fn from(id: RequestId) -> Self {
        Self {
            job: id % (1 << Self::JOB_BITS),
            number: (id >> Self::JOB_BITS) as u16,
        }
    }
}

impl From<Part> for RequestId {
    fn from(part: Part) -> Self {
        part.job | Self::from(part.number) << Part::JOB_BITS
    }
}

/// See [`SavedWait`].
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaitRow {
    pub since: Micros,
    pub lapses: u32,
    pub outlasted_before: Micros,
    pub reserved: Vec<(NodeId, u64)>,
    pub reserved_since: Micros,
    pub not_before: Micros,
}

impl From<SavedWait> for WaitRow {
    fn from(wait: SavedWait) -> Self {
        let SavedWait {
            since,
            lapses,
            outlasted_before,
            reserved,
            reserved_since,
            not_before,
        } = wait;
        Self {
            since,
            lapses,
            outlasted_before,
            reserved,
            reserved_since,
            not_before,
        }
    }
}

impl From<WaitRow> for SavedWait {
    fn from(row: WaitRow) -> Self {
        let WaitRow {
            since,
            lapses,
            outlasted_before,
            reserved,
            reserved_since,
            not_before,
        } = row;
        Self {
            since,
            lapses,
            outlasted_before,
            reserved,
            reserved_since,
            not_before,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RequestRow {
    pub name: String,
    pub request: Request,
}

/// What is kept about a grant for an outside job manager.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Notes {
    /// When its request's time limit ends it.
    pub ends_at: Option<Micros>,
    /// The deadline of its recall.
    pub recall_by: Option<Micros>,
    /// Why it goes as soon as it is empty.
    pub fate: Option<ReleaseCause>,
    /// It no longer counts towards its request.
    pub uncounted: bool,
    /// By the tasks' numbers: their names, and how those that are to stop were told to.
    pub names: BTreeMap<u32, String>,
    pub stopping: BTreeMap<u32, Action>,
}

/// The answer to a write with an idempotency key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    pub digest: [u8; 32],
    pub at: Micros,
    pub json: String,
}

/// A gang's present attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub earlier_attempts: u32,
    pub has_run: bool,
    /// It has lost a task, so the rest are being stopped.
    pub is_broken: bool,
    /// It is to start over at no cost in retries, as after an eviction.
    #[serde(rename = "is_evicted")]
    pub restarts_freely: bool,
    /// One of its tasks may still be running on a node that was given up for lost, so it must not start over.
    #[serde(default)]
    pub has_lost_a_task: bool,
    /// How the task that leads it ended, if it has.
    #[serde(default)]
    pub leader: Option<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeRow {
    pub name: String,
    pub incarnation: String,
    pub condition: Condition,
    pub labels: Labels,
    pub only_user: Option<String>,
    pub enforced: Vec<String>,
    pub version: String,
    /// Where other nodes reach it.
    pub host: String,
    /// How long after it was last heard from its tasks that may run again are sure to be dead.
    pub fence: Micros,
    /// Why an administrator drained it.
    pub drained: Option<String>,
    /// It stays here because the history names it.
    pub removed: bool,
    pub revoked: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantRow {
    pub part: Part,
    pub node: NodeId,
    /// Launched and not yet heard of again. The first is running, and the rest were sent ahead.
    pub tasks: VecDeque<(Launch, TaskId)>,
    /// Those of them that the node stops when its lease ends.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub fenced: BTreeSet<Launch>,
    /// When the first began.
    pub since: Micros,
    pub safe_until: Micros,
    pub evicted: bool,
    pub launches: Launch,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notes: Option<Box<Notes>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest: Option<Box<Guest>>,
    /// How many steps have been numbered for its task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub steps: u32,
}

/// A step's grant lies inside another, and is not in the scheduler's books.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guest {
    pub host: GrantId,
    /// The task there that it runs beside.
    pub beside: TaskId,
    pub resources: Resources,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub task: TaskId,
    pub node: NodeId,
    pub started: Micros,
    pub ended: Micros,
    pub state: State,
    pub outcome: Outcome,
    pub output: Option<KeptOutput>,
    pub usage: Usage,
}

/// CPU, memory and GPUs, in the units of `Resources`.
pub type Size = [u64; 3];

/// A column that holds MessagePack, with fields by position.
pub struct Packed<T>(pub T);

impl<T: Serialize> ToSql for Packed<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        rmp_serde::to_vec(&self.0)
            .map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))?
            .to_sql(column)
    }
}

pub fn packed<T: DeserializeOwned>(row: &rusqlite::Row, column: usize) -> rusqlite::Result<T> {
    Ok(rmp_serde::from_slice(row.get_ref(column)?.as_blob()?).map_err(FromSqlError::other)?)
}

/// A column that holds JSON.
pub struct Json<T>(pub T);

impl<T: Serialize> Json<T> {
    pub fn text(&self) -> rusqlite::Result<String> {
        serde_json::to_string(&self.0)
            .map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))
    }
}

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        self.text()?.to_sql(column)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?)
            .map(Self)
            .map_err(FromSqlError::other)
    }
}

pub fn json<T: DeserializeOwned>(row: &rusqlite::Row, column: usize) -> rusqlite::Result<T> {
    row.get(column).map(|Json(value)| value)
}
