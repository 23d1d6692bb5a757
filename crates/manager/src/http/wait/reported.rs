//! Which failures each user has been told of, so that `weir wait --all` does not fail for ever
//! after one of them.
//!
//! The notes are a file in the home and not part of the store. If they are lost, as at a failover,
//! old failures are only reported once more.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use weir_client::write_private;
use weir_protocol::units::{self, Micros, seconds};
use weir_protocol::{Error, JobFilter, JobId, State};
use weir_store::{Detail, JobRow};

use crate::Manager;
use crate::panics::blocking;

const FILE: &str = "reported.json";
/// How many of a user's notes of each kind are kept. A forgotten one costs one more report.
const MAX_NOTES: usize = 256;

/// Held from reading the file to writing it.
static WRITING: Mutex<()> = Mutex::const_new(());

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub job: JobId,
    ended_at: Micros,
}

impl Failure {
    pub fn of((job, _, progress): &JobRow) -> Self {
        Self {
            job: *job,
            ended_at: progress.ended_at.unwrap_or_default(),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Note {
    reported_at: Micros,
    failure: Failure,
}

#[derive(Default, Serialize, Deserialize)]
struct Notes {
    /// From waits for all jobs. Every failure up to the one that is noted has been reported.
    all_up_to: Vec<Note>,
    /// From waits for particular jobs.
    single: Vec<Note>,
}

fn read(home: &Path) -> BTreeMap<String, Notes> {
    let json = std::fs::read(home.join(FILE)).unwrap_or_default();
    serde_json::from_slice(&json).unwrap_or_default()
}

async fn latest_submission(manager: &Manager, user: &str) -> Result<Micros, Error> {
    let newest = JobFilter {
        user: Some(user.into()),
        limit: Some(1),
        ..JobFilter::default()
    };
    let page = manager
        .readers
        .jobs(newest, Detail::Full, |(_, spec, _)| spec.submitted_at)
        .await?;
    Ok(page.jobs.first().copied().unwrap_or_default())
}

/// The user's jobs that failed or were cancelled, less those that the user was told of and has
/// moved on from, by submitting more. What was told after this wait `began` still counts, so that
/// waits which overlap agree.
pub async fn unreported(
    manager: &Manager,
    user: &str,
    began: Micros,
) -> Result<Vec<Failure>, Error> {
    let moved_on_at = latest_submission(manager, user).await?.min(began);
    let home = manager.home.clone();
    let notes = blocking(move || Ok(read(&home)))
        .await?
        .remove(user)
        .unwrap_or_default();
    let earlier = |notes: Vec<Note>| {
        notes
            .into_iter()
            .filter(|note| note.reported_at < moved_on_at)
            .map(|note| note.failure)
            .collect::<Vec<_>>()
    };
    let reported_up_to = earlier(notes.all_up_to)
        .iter()
        .map(|failure| failure.ended_at)
        .max();
    let reported_singly = earlier(notes.single);

    let mut failures = Vec::new();
    for state in [State::Failed, State::Cancelled] {
        let mut filter = JobFilter {
            state: Some(state),
            user: Some(user.into()),
            since: reported_up_to.map(seconds),
            ..JobFilter::default()
        };
        loop {
            let view = |row: JobRow| (Failure::of(&row), row.1.attached);
            let page = manager
                .readers
                .jobs(filter.clone(), Detail::Full, view)
                .await?;
            for (failure, is_attached) in page.jobs {
                // The exit code of `weir run` reports an attached job's failure.
                let was_reported_by_run = is_attached && failure.ended_at < moved_on_at;
                let is_covered = reported_up_to.is_some_and(|up_to| failure.ended_at <= up_to);
                if !was_reported_by_run && !is_covered && !reported_singly.contains(&failure) {
                    failures.push(failure);
                }
            }
            filter.before = page.next;
            if page.next.is_none() {
                break;
            }
        }
    }
    Ok(failures)
}

/// Notes that the user is being told of these failures, which with `are_all` were all that they did
/// not know of.
pub async fn note(manager: &Manager, user: &str, mut failures: Vec<Failure>, are_all: bool) {
    let Some(&latest) = failures.iter().max_by_key(|failure| failure.ended_at) else {
        return;
    };
    if are_all {
        failures = vec![latest];
    }
    let home = manager.home.clone();
    let user = user.to_owned();
    let writing = WRITING.lock().await;
    let write = move || {
        let _writing = writing;
        let mut by_user = read(&home);
        let notes = by_user.entry(user).or_default();
        let list = if are_all {
            &mut notes.all_up_to
        } else {
            &mut notes.single
        };
        failures.retain(|failure| list.iter().all(|note| note.failure != *failure));
        list.extend(failures.into_iter().map(|failure| Note {
            reported_at: units::now(),
            failure,
        }));
        list.drain(..list.len().saturating_sub(MAX_NOTES));
        write_private(
            &home.join(FILE),
            &serde_json::to_vec(&by_user).expect("it is plain data"),
        )
    };
    // On a full disk the wait must still be answered.
    let _ = blocking(write).await;
}
