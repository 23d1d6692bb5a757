//! The limits on input. `docs/commands.md` lists them for users.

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
pub const MAX_LABELS: usize = 64;
pub const MAX_DEPENDENCIES: usize = 10_000;
pub const MAX_RETRIES: u32 = 1_000;
/// Job ids in one request.
pub const MAX_IDS: usize = 100_000;
/// Rows in one page of a list.
pub const MAX_PAGE: usize = 10_000;
pub const MAX_INPUT_CHUNK_BYTES: usize = 256 << 10;
/// Bytes, or thousandths of any other resource.
pub const MAX_AMOUNT: u64 = 4_000_000_000_000_000_000;
pub const MAX_GPUS_ON_A_NODE: u64 = 4_096;
pub const MAX_DURATION_SECONDS: u64 = 100 * 365 * 86_400;
pub const MAX_GANG: u32 = 10_000;
/// Any body but a submission.
pub const MAX_SMALL_BODY_BYTES: usize = 4 << 20;
/// Requests that stay open, in the cluster and on one job's events.
pub const MAX_STREAMS: usize = 16_384;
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
