mod job_managers;
mod large;
mod quota_model;
mod random_workloads;
mod recall;
mod rig;
mod sites;
mod world;
