//! Tests of the `weir` program, each against a real cluster of its own.

mod access;
mod bad_input;
mod config;
mod gangs;
mod harness;
mod help;
mod jobs;
mod processes;
mod quota;
mod reclaim;
mod replay;
mod restart;
mod run;
mod sharing;
mod simulate;
