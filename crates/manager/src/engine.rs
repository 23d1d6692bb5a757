//! The engine thread: take whatever has arrived, decide, commit once, and only then tell anyone (R8).
//! While one commit syncs the next batch gathers, so a slow disk makes batches larger and not more frequent.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use weir_protocol::Error;

use crate::clock::now;
use crate::cluster::Cluster;
use crate::metrics::Counts;
use crate::store::{Record, Store};
use crate::{Phase, stopping};

/// How many calls may wait for the engine, and so the most in one batch.
const MAX_WAITING_CALLS: usize = 4096;

/// How many of the agents' reports may. It bounds a turn, and so how long a user waits on a busy cluster.
const MAX_WAITING_REPORTS: usize = 8192;

/// A commit through etcd costs the same however little it has. While nodes have work in hand, they are this far apart.
const UNHURRIED_TURN: Duration = Duration::from_millis(10);

/// Runs once the batch is on disk, or has failed to get there.
type Reply = Box<dyn FnOnce(&mut Cluster, Result<(), Error>) + Send>;
type Call = Box<dyn FnOnce(&mut Cluster, &Store) -> Reply + Send>;

pub struct Engine {
    calls: mpsc::Sender<(Call, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    room_for_reports: Arc<Semaphore>,
}

impl Engine {
    pub fn start(
        store: Store,
        cluster: Cluster,
        phase: watch::Sender<Phase>,
        counts: Counts,
    ) -> Result<Self, Error> {
        let (calls, inbox) = mpsc::channel();
        // Also in a debug build: a restart recovers from the store, and half a manager does not.
        let run = move || {
            let result = catch_unwind(AssertUnwindSafe(|| run(cluster, store, &inbox, &counts)));
            phase.send_replace(Phase::Stopped(
                result.unwrap_or_else(|_| std::process::abort()),
            ));
        };
        let thread = std::thread::Builder::new().name("engine".into()).spawn(run);
        thread.map_err(|cause| Error::system("start the engine", cause))?;
        let [room, room_for_reports] =
            [MAX_WAITING_CALLS, MAX_WAITING_REPORTS].map(|most| Semaphore::new(most).into());
        Ok(Self {
            calls,
            room,
            room_for_reports,
        })
    }

    /// Returns the function's result once all that it saw or changed is on disk.
    pub async fn call<T: Send + 'static>(
        &self,
        function: impl FnOnce(&mut Cluster, &Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        self.send(
            &self.room,
            1,
            Box::new(|cluster, store| {
                let result = function(cluster, store);
                Box::new(|_, committed| drop(reply.send(committed.and(result))))
            }),
        )
        .await;
        answer.await.unwrap_or_else(|_| Err(stopping()))
    }

    /// Calls the function between turns, when the engine and the store agree. It must change nothing.
    pub async fn after_commit<T: Send + 'static>(
        &self,
        function: impl FnOnce(&mut Cluster) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        self.send(
            &self.room,
            1,
            Box::new(|_, _| Box::new(|cluster, _| drop(reply.send(function(cluster))))),
        )
        .await;
        answer.await.map_err(|_| stopping())
    }

    /// Whether agents' reports are waiting for room, so that their silence says nothing.
    pub fn is_backed_up(&self) -> bool {
        self.room_for_reports.available_permits() == 0
    }

    /// Queues the function and does not wait for it.
    pub async fn tell(&self, function: impl FnOnce(&mut Cluster) + Send + 'static) {
        self.send(&self.room, 1, unanswered(function)).await;
    }

    /// The same for a function that handles this many reports.
    pub async fn report(
        &self,
        reports: usize,
        function: impl FnOnce(&mut Cluster) + Send + 'static,
    ) {
        self.send(
            &self.room_for_reports,
            reports.min(MAX_WAITING_REPORTS) as u32,
            unanswered(function),
        )
        .await;
    }

    async fn send(&self, room: &Arc<Semaphore>, places: u32, call: Call) {
        let permit = room
            .clone()
            .acquire_many_owned(places)
            .await
            .expect("the semaphore is never closed");
        // If the engine has stopped, the reply is dropped, and that tells the caller.
        let _ = self.calls.send((call, permit));
    }
}

fn unanswered(function: impl FnOnce(&mut Cluster) + Send + 'static) -> Call {
    Box::new(|cluster, _| {
        function(cluster);
        Box::new(|_, _| ())
    })
}

/// Whether most of the grants that a turn changed have several tasks waiting on their nodes.
fn can_wait(records: &[Record]) -> bool {
    let vote = |record: &Record| match record {
        Record::Grant(_, row) if row.tasks.len() > 3 => 1,
        Record::Grant(..) | Record::GrantReturned(_) => -1,
        _ => 0,
    };
    records.iter().map(vote).sum::<i64>() > 0
}

fn run(
    mut cluster: Cluster,
    store: Store,
    inbox: &mpsc::Receiver<(Call, OwnedSemaphorePermit)>,
    counts: &Counts,
) -> Result<(), Error> {
    let mut replies = Vec::new();
    loop {
        let patience = cluster.wake_at().map_or(Duration::MAX, |at| {
            Duration::from_micros(at.saturating_sub(now()))
        });
        let first = match inbox.recv_timeout(patience) {
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
            first => first.ok(),
        };
        let began = Instant::now();
        cluster.broker.now = now();
        if cluster.storage.is_due(cluster.broker.now) {
            store.check_present()?;
            if let Err(error) = cluster.measure_storage(&store) {
                tracing::error!(%error, "the store cannot be measured");
            }
        }
        cluster.batch.try_gates(&mut cluster.broker, &store);
        // Taken all at once, so that none comes in for the room that another has just left.
        let batch: Vec<_> = first.into_iter().chain(inbox.try_iter()).collect();
        replies.extend(
            batch
                .into_iter()
                .map(|(call, _permit)| call(&mut cluster, &store)),
        );

        let records = cluster.decide(&store);
        let decided = Instant::now();
        let committed = store.commit(&records);
        if !records.is_empty() {
            // The callers are told that the cluster is stopping, as their replies are dropped.
            store.check_present()?;
        }
        counts.note_turn(
            &records,
            decided - began,
            decided.elapsed(),
            committed.is_ok(),
        );
        match &committed {
            Ok(()) => cluster.announce(),
            Err(error) => {
                // Nobody has heard of the batch, so going back to what is on disk undoes it.
                tracing::error!(%error, "a commit failed");
                // A journal may have it after all, and pods are not in the store, so then only a fresh start will do.
                if store.has_failover() || cluster.pods.is_some() {
                    replies
                        .drain(..)
                        .for_each(|reply| reply(&mut cluster, committed.clone()));
                    return committed;
                }
                cluster = cluster.roll_back(&store)?;
            }
        }
        replies
            .drain(..)
            .for_each(|reply| reply(&mut cluster, committed.clone()));
        cluster.meter.look(&mut cluster.broker);
        if store.has_failover() && can_wait(&records) {
            std::thread::sleep(UNHURRIED_TURN.saturating_sub(began.elapsed()));
        }
    }
}
