//! From the options of sbatch, salloc and srun to a submission, and what a job then knows of
//! itself.

pub mod allocation;
pub mod dependency;
pub mod directives;
pub mod export;
pub mod interactive;
pub mod options;
mod placement;
pub mod plan;
pub mod request;
pub mod sites;
pub mod size;
pub mod step;
pub mod step_gpus;
pub mod variables;
