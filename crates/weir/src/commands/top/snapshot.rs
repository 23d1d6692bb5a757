//! What `weir top` shows, and how it is kept up to date.

use std::time::{Duration, Instant};

use tokio::sync::watch;
use weir_client::Client;
use weir_protocol::{Brief, Code, Error, Group, JobFilter, Node, Resources};

/// Several screens' worth, and few enough to ask for every second.
pub const JOBS_SHOWN: usize = 200;
/// After this long without an answer, the screen says that it is out of date.
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
/// A large cluster is asked less often: the pause is this many times what the last fetch took.
const PAUSE_PER_FETCH_TIME: u32 = 20;
/// Bounds on that pause, which spare the manager and keep the screen fresh.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Snapshot {
    pub capacity: Resources,
    pub groups: Vec<Group>,
    pub jobs: Vec<Brief>,
    pub nodes: Vec<Node>,
    /// Why the snapshot is out of date, if it is.
    pub trouble: Option<String>,
}

pub async fn fetch(client: &mut Client) -> Result<Snapshot, Error> {
    let filter = JobFilter {
        ended: Some(false),
        within: Some(0),
        limit: Some(JOBS_SHOWN),
        ..JobFilter::default()
    };
    let fetching = async {
        Ok(Snapshot {
            capacity: client.cluster().await?.capacity,
            groups: client.groups().await?,
            nodes: client.nodes().await?,
            jobs: client.briefs(&filter, |job| job).await?,
            trouble: None,
        })
    };
    match tokio::time::timeout(FETCH_TIMEOUT, fetching).await {
        Ok(fetched) => fetched,
        Err(_) => Err(Error::new(
            Code::Unavailable,
            "the manager does not answer",
            "try again",
        )),
    }
}

pub async fn keep_fetching(mut client: Client, snapshots: watch::Sender<Snapshot>) {
    let mut took = Duration::ZERO;
    loop {
        tokio::time::sleep((took * PAUSE_PER_FETCH_TIME).clamp(MIN_PAUSE, MAX_PAUSE)).await;
        let began = Instant::now();
        match fetch(&mut client).await {
            Ok(snapshot) => {
                snapshots.send_replace(snapshot);
            }
            Err(error) => snapshots.send_modify(|snapshot| snapshot.trouble = Some(error.message)),
        }
        took = began.elapsed();
    }
}
