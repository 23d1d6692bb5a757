//! Finds a cluster, connects to it and calls it. The server's side of a connection is in `serving`.

mod client;
mod connection;
mod failure;
mod home;
mod job_manager;
mod remote;
mod route;
mod secrets;
pub mod serving;
mod stream;
mod url;
pub mod users;

pub use client::{AttachQuery, Client, WaitQuery};
pub use connection::{
    Connector, KEY_HEADER, Patience, REVISION, REVISION_HEADER, patiently, report_silence_with,
    with_patience,
};
pub use failure::{broke_off, in_doubt};
pub use home::{
    Daemon, Elsewhere, Home, MACHINE_SOCKET, MEMBER_LINK, MEMBER_MARK, Machine, short_path,
    write_private,
};
pub use job_manager::JobManager;
pub use remote::{BUILT_IN_NAME, Remote, tls_provider};
pub use route::{MANAGERS_HEADER, Reached, Route};
pub use secrets::{Key, digest, new_secret};
pub use stream::Stream;
// A program that calls a cluster needs only this crate.
pub use weir_protocol::*;
