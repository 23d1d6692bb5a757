//! Workload logs.
