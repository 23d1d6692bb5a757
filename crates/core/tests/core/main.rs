mod quota_model;
mod random_workloads;
mod world;
