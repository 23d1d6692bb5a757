//! Weir's rules of sharing: who gets which resources on which node, and why the rest wait.
//!
//! The crate has no clock, I/O or threads. Callers feed [`Scheduler::step`] the time and an [`Input`], and
//! act on the [`Effect`]s. The rule numbers in comments (R1 to R10) are those of `docs/sharing.md`.

mod admit;
mod ageing;
mod audit;
mod candidates;
mod claims;
mod demand;
mod drain;
mod explain;
mod fill;
mod grants;
mod guarantee;
mod managers;
mod nodes;
mod order;
mod pass;
mod place;
mod queue;
mod quota;
mod recall;
mod reclaim;
mod renew;
mod reservations;
mod resite;
mod room;
mod rules;
mod scheduler;
mod shapes;
mod snapshot;
mod tree;
mod types;
mod usage;
mod vector;
mod victims;
mod waits;

pub use explain::{Explanation, Holder, Reclaim};
pub use quota::quotas;
pub use rules::{GroupRules, Policy, Rule, Rules, RulesFault, UNIT_WEIGHT, parent_name};
pub use scheduler::Scheduler;
pub use types::*;
pub use usage::{PastUse, UseOf};
pub use waits::SavedWait;
