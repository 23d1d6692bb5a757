//! The limits on input. `docs/commands.md` lists them for users.

use std::time::Duration;

pub const MAX_TASKS: u64 = 10_000_000;
/// A command's arguments together. Linux refuses any one argument over 128 KiB.
pub const MAX_COMMAND_BYTES: usize = 1 << 20;
pub const MAX_ENVIRONMENT_BYTES: usize = 1 << 20;
pub const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 64;
pub const MAX_LINES_BYTES: usize = 128 << 20;
pub const MAX_BODY_BYTES: usize = 2 * MAX_LINES_BYTES;
pub const MAX_CONFIG_BYTES: usize = 16 << 20;
pub const MAX_GROUPS: usize = 10_000;
pub const MAX_GROUP_DEPTH: usize = 8;
pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_MEMO_BYTES: usize = 64 << 10;
/// Named by their indices in one change.
pub const MAX_NAMED_TASKS: usize = 100_000;
pub const MAX_LABELS: usize = 64;
pub const MAX_DEPENDENCIES: usize = 10_000;
pub const MAX_RETRIES: u32 = 1_000;
/// Job ids in one request.
pub const MAX_IDS: usize = 100_000;
/// Rows in one page of a list.
pub const MAX_PAGE: usize = 10_000;
/// A page of jobs is closed sooner if their commands are long.
pub const MAX_PAGE_BYTES: usize = 8 << 20;
/// Arguments that are `{}`.
pub const MAX_PLACEHOLDERS: usize = 64;
pub const MAX_INPUT_CHUNK_BYTES: usize = 256 << 10;
/// Bytes, or thousandths of any other resource.
pub const MAX_AMOUNT: u64 = 4_000_000_000_000_000_000;
pub const MAX_GPUS_ON_A_NODE: u64 = 4_096;
pub const MAX_DURATION_SECONDS: u64 = 100 * 365 * 86_400;
/// Kinds of resource in one job or request.
pub const MAX_RESOURCES_IN_A_JOB: usize = 64;
/// These three count what has not ended. Slurm's `MaxStepCount` is the same.
pub const MAX_STEPS_OF_A_USER: u64 = 40_000;
pub const MAX_OPENED_JOBS_OF_A_USER: u64 = 10_000;
/// Array ranges, dependencies and named nodes together. Two of the longest arrays fit.
pub const MAX_LIST_ENTRIES_OF_A_USER: u64 = 2 * MAX_TASKS;
pub const MAX_GANG: u32 = 10_000;
/// Any body but a submission.
pub const MAX_SMALL_BODY_BYTES: usize = 4 << 20;
/// Items in a body's lists and objects together. Each takes more memory than its text does.
pub const MAX_ITEMS_IN_A_BODY: usize = 2_000_000;
/// Bodies that are being read or acted on, of one user and of all.
pub const MAX_BODIES_OF_A_USER_BYTES: usize = MAX_BODY_BYTES;
pub const MAX_BODIES_BYTES: usize = 2 * MAX_BODY_BYTES;
pub const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long a connection may take over a request's head, or sit idle. A body gets a second more for
/// each MiB.
pub const SLOWEST_HEAD: Duration = Duration::from_secs(20);
pub const MAX_CONNECTIONS_OF_A_USER: usize = 4_096;
/// Connections over the network that have shown no credentials yet, from one address and from all.
pub const MAX_STRANGERS_FROM_AN_ADDRESS: usize = 512;
pub const MAX_STRANGERS: usize = 8_192;
/// Requests that stay open, of one user and on one job's events.
pub const MAX_STREAMS: usize = 4_000;
pub const MAX_EVENT_STREAMS: usize = 16;
pub const MAX_EVENT_WAIT_SECONDS: f64 = 60.0;
pub const MAX_EVENTS_IN_A_PAGE: usize = 2_000;
pub const MAX_REQUESTS_IN_A_JOB: usize = 256;
pub const MAX_GRANTS_IN_A_REQUEST: u64 = 1_000_000;
pub const MAX_NAMED_NODES: usize = 10_000;
/// Launches, tasks or grants in one call.
pub const MAX_BATCH: usize = 10_000;
pub const MAX_TASKS_IN_A_GRANT: usize = 256;
pub const KEYS_KEPT_SECONDS: u64 = 86_400;

/// How much of a disk is left free. On a small disk that is a tenth, as `min_free_disk` could be
/// all of it.
pub fn disk_floor(min_free_disk: u64, disk_size: u64) -> u64 {
    min_free_disk.min(disk_size / 10)
}
