//! The soft resource limits (`ulimit -S`) that a task inherits from whoever submitted it.
//!
//! As in Slurm, they travel in the job's environment. They are then stored once for all the jobs
//! that share it, and the supervisor takes the entry out again before the task starts.

use nix::libc::RLIM_INFINITY;
use nix::sys::resource::{Resource, getrlimit};

use crate::os_text::OsText;

/// The entry of a job's environment that carries the limits.
pub const VARIABLE: &str = "WEIR_SOFT_LIMITS";
/// The word that `ulimit` and `prlimit` have for no limit.
const UNLIMITED: &str = "unlimited";

/// The limits that Slurm propagates, by the names that `prlimit` has for them.
pub const NAMES: [(&str, Resource); 10] = [
    ("as", Resource::RLIMIT_AS),
    ("core", Resource::RLIMIT_CORE),
    ("cpu", Resource::RLIMIT_CPU),
    ("data", Resource::RLIMIT_DATA),
    ("fsize", Resource::RLIMIT_FSIZE),
    ("memlock", Resource::RLIMIT_MEMLOCK),
    ("nofile", Resource::RLIMIT_NOFILE),
    ("nproc", Resource::RLIMIT_NPROC),
    ("rss", Resource::RLIMIT_RSS),
    ("stack", Resource::RLIMIT_STACK),
];

/// Each limit is in the kernel's units, with `RLIM_INFINITY` for none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SoftLimits(pub Vec<(Resource, u64)>);

impl SoftLimits {
    /// This process's limits.
    pub fn own() -> Self {
        let soft_limit =
            |&(_, resource): &(&str, Resource)| Some((resource, getrlimit(resource).ok()?.0));
        Self(NAMES.iter().filter_map(soft_limit).collect())
    }

    /// Reads the variable's value, such as `nofile=1024,core=unlimited`. A part that is not
    /// understood is passed over, because a later release may know more limits.
    pub fn parse(value: &str) -> Self {
        let limit = |part: &str| {
            let (name, amount) = part.split_once('=')?;
            let &(_, resource) = NAMES.iter().find(|&&(known, _)| known == name)?;
            let amount = if amount == UNLIMITED {
                RLIM_INFINITY
            } else {
                amount.parse().ok()?
            };
            Some((resource, amount))
        };
        Self(value.split(',').filter_map(limit).collect())
    }

    /// The `NAME=value` entry for a job's environment.
    pub fn entry(&self) -> OsText {
        let part = |&(resource, amount): &(Resource, u64)| {
            let (name, _) = NAMES.iter().find(|&&(_, known)| known == resource)?;
            let amount = if amount == RLIM_INFINITY {
                UNLIMITED.into()
            } else {
                amount.to_string()
            };
            Some(format!("{name}={amount}"))
        };
        let parts: Vec<_> = self.0.iter().filter_map(part).collect();
        format!("{VARIABLE}={}", parts.join(",")).into()
    }
}
