//! A driver says how many grants a job wants, and what to launch into them. The rest of a job's
//! life is the same for every kind, and is in `jobs/`.

pub(crate) mod batch;
pub(crate) mod opened;
pub mod pods;
