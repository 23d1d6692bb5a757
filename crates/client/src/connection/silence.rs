//! Notices a cluster that takes a request and never answers, as one does that is stopped by
//! SIGSTOP.
//!
//! A slow answer proves nothing, since some requests wait for days. So the client asks for
//! `/healthz` on a second connection, which a daemon that runs answers at once.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep, timeout};

use super::Connector;
use crate::failure::{SILENT, lost};
use crate::serving::{RequestKind, last_segment};
use weir_protocol::{Code, Error};

/// A brief request that takes this long is suspect.
const PROBE_BRIEF_AFTER: Duration = Duration::from_secs(3);
/// Thousands of requests may be waiting, so each of them probes rarely.
const PROBE_WAITING_AFTER: Duration = Duration::from_secs(20);
/// A probe that has had no answer for this long is looked into, and then again this often.
const SLOWEST_PROBE: Duration = Duration::from_secs(2);
/// An agent takes a few seconds to find that it cannot reach a manager, and then says better why.
/// So a silence of unknown cause is reported only after this long.
const REPORT_AFTER: Duration = Duration::from_secs(6);
/// A daemon that is only overloaded gets this long.
const GIVE_UP_AFTER: Duration = Duration::from_secs(25);
/// A daemon whose process is known to be stopped gets this long.
const GIVE_UP_ON_STOPPED_AFTER: Duration = Duration::from_secs(6);

static REPORT: OnceLock<fn(&Error)> = OnceLock::new();
/// A command may have several requests open, and should speak once.
static IS_REPORTED: AtomicBool = AtomicBool::new(false);

/// Sets the function that tells this process's user that the cluster has fallen silent, while a
/// request waits on.
pub fn report_silence_with(report: fn(&Error)) {
    REPORT.get_or_init(|| report);
}

/// Watches one request for a cluster that has fallen silent.
#[derive(Debug)]
pub struct Watchdog {
    probe_after: Duration,
    may_give_up: bool,
    /// The process at the other end, if that is on this machine.
    pid: Option<i32>,
}

impl Watchdog {
    pub fn new(path: &str, pid: Option<i32>) -> Self {
        let kind = RequestKind::of(path);
        let is_brief = kind == RequestKind::Brief;
        Self {
            probe_after: if is_brief {
                PROBE_BRIEF_AFTER
            } else {
                PROBE_WAITING_AFTER
            },
            // The other requests belong to a job that runs on meanwhile, and that would be
            // cancelled if they left.
            may_give_up: is_brief || last_segment(path) == "wait",
            pid,
        }
    }

    pub async fn unless_silent<T>(
        &self,
        connector: &Connector,
        answer: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let silence = async {
            loop {
                sleep(self.probe_after).await;
                if let Err(error) = Box::pin(self.await_sign_of_life(connector)).await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            answer = answer => Ok(answer),
            error = silence => Err(error),
        }
    }

    async fn await_sign_of_life(&self, connector: &Connector) -> Result<(), Error> {
        let began = Instant::now();
        let mut answered = std::pin::pin!(async {
            while probe(connector).await.is_err() {
                sleep(SLOWEST_PROBE).await;
            }
        });
        while timeout(SLOWEST_PROBE, &mut answered).await.is_err() {
            let stopped = self.pid.filter(|&pid| is_stopped(pid));
            let error = describe(stopped);
            let patience = if stopped.is_some() {
                GIVE_UP_ON_STOPPED_AFTER
            } else {
                GIVE_UP_AFTER
            };
            if self.may_give_up && began.elapsed() >= patience {
                return Err(error);
            }
            if stopped.is_none() && began.elapsed() < REPORT_AFTER {
                continue;
            }
            let was_reported = IS_REPORTED.swap(true, Ordering::Relaxed);
            if let Some(report) = REPORT.get().filter(|_| !was_reported) {
                report(&error);
            }
        }
        IS_REPORTED.store(false, Ordering::Relaxed);
        Ok(())
    }
}

async fn probe(connector: &Connector) -> Result<(), Error> {
    let (stream, _) = connector.connect().await?;
    let (mut sender, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(lost)?;
    tokio::spawn(driver);
    let request = Request::get("/healthz")
        .header("host", "weir")
        .body(Empty::<Bytes>::new())
        .map_err(lost)?;
    let status = sender.send_request(request).await.map_err(lost)?.status();
    // An agent answers so when the manager behind it does not. Any other refusal is a sign of life.
    if status == StatusCode::SERVICE_UNAVAILABLE {
        Err(lost(status))
    } else {
        Ok(())
    }
}

/// Whether a signal or a debugger has stopped the process.
fn is_stopped(pid: i32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let state = status.lines().find_map(|line| line.strip_prefix("State:"));
    state.is_some_and(|state| state.trim_start().starts_with(['T', 't']))
}

fn describe(stopped: Option<i32>) -> Error {
    let doubt =
        "it may yet act on this request, so check `weir jobs` before you repeat a submission";
    match stopped {
        Some(pid) => Error::new(
            Code::Unavailable,
            format!("{SILENT}, as its process {pid} is stopped"),
            format!("resume it with `kill -CONT {pid}`; {doubt}"),
        ),
        None => Error::new(
            Code::Unavailable,
            format!("{SILENT}: its manager is stopped, overloaded or out of reach"),
            format!("check the manager's machine; {doubt}"),
        ),
    }
}
