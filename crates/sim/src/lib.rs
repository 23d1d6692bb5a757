//! The simulator. It plays a workload, in virtual time, against the scheduler that the manager uses or against
//! a baseline. Policies are told what a job asks for and never how long it will run.

mod baseline;
mod idle;
mod in_share;
mod policy;
pub mod report;
mod simulation;
mod summary;
pub mod trace;
mod workload;

pub use policy::Policy;
pub use simulation::{Event, EventKind, Simulation};
pub use summary::{JobResult, Summary};
pub use workload::{Job, Profile, Workload};
