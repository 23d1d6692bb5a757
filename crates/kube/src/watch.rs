//! Lists and watches kinds of object, as informers do, and sends each change as an [`Update`].

use std::fmt::Debug;
use std::time::Duration;

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use weir_manager::pods::Uid;

use crate::errors::status_code;
use crate::update::Update;

/// A cluster gains a kind only by an upgrade, or by new manifests.
const MISSING_KIND_RETRY_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Availability {
    Required,
    /// An older cluster may lack the kind, and older manifests the right to list it. The kind is
    /// then taken to have no objects.
    Optional,
}

fn is_unavailable(error: &watcher::Error) -> bool {
    let watcher::Error::InitialListFailed(cause) = error else {
        return false;
    };
    matches!(status_code(cause), Some(403 | 404))
}

/// Running watches, which stop when this is dropped.
pub struct Watches {
    client: Client,
    updates: mpsc::Sender<Update>,
    tasks: JoinSet<Option<()>>,
}

impl Watches {
    pub fn new(client: Client, updates: mpsc::Sender<Update>) -> Self {
        Self {
            client,
            updates,
            tasks: JoinSet::new(),
        }
    }

    /// Watches one more kind. `convert` is given an object's key, and the object unless it has been
    /// deleted.
    pub fn start<K>(
        &mut self,
        availability: Availability,
        key: fn(&K) -> Option<String>,
        convert: fn(Uid, Option<K>) -> Update,
    ) where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let client = self.client.clone();
        let updates = self.updates.clone();
        self.tasks
            .spawn(watch(client, availability, key, convert, updates));
    }

    pub fn count(&self) -> usize {
        self.tasks.len()
    }
}

/// Doubles with each failure up to 2 to 4 s, with jitter so that the watches do not retry together.
fn backoff(failures: u32) -> Duration {
    Duration::from_millis(fastrand::u64(250..500) << failures.min(3))
}

/// The library lists in pages, resumes by resource version, and lists again when that has expired.
/// An object that a new list lacks was deleted meanwhile. Returns when nobody receives the updates.
async fn watch<K>(
    client: Client,
    availability: Availability,
    key: fn(&K) -> Option<String>,
    convert: fn(Uid, Option<K>) -> Update,
    updates: mpsc::Sender<Update>,
) -> Option<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = watcher::watcher(Api::<K>::all(client), watcher::Config::default()).boxed();
    let mut known = FxHashSet::<Uid>::default();
    // The known objects that the list in progress has not named yet.
    let mut stale = FxHashSet::default();
    let mut has_synced = false;
    let mut failures = 0u32;
    loop {
        let (object, exists) = match events.next().await? {
            Ok(Event::Apply(object) | Event::InitApply(object)) => (object, true),
            Ok(Event::Delete(object)) => (object, false),
            Ok(Event::Init) => {
                stale = known.clone();
                continue;
            }
            Ok(Event::InitDone) => {
                for gone in stale.drain() {
                    known.remove(&gone);
                    updates.send(convert(gone, None)).await.ok()?;
                }
                if !has_synced {
                    has_synced = true;
                    updates.send(Update::Synced).await.ok()?;
                }
                failures = 0;
                continue;
            }
            Err(error) if availability == Availability::Optional && is_unavailable(&error) => {
                if !has_synced {
                    let kind = K::plural(&());
                    tracing::info!(
                        kind = &*kind,
                        %error,
                        "a kind cannot be listed, so none is counted"
                    );
                    has_synced = true;
                    updates.send(Update::Synced).await.ok()?;
                }
                tokio::time::sleep(MISSING_KIND_RETRY_INTERVAL).await;
                continue;
            }
            Err(error) => {
                failures += 1;
                if failures.is_power_of_two() {
                    tracing::warn!(kind = &*K::plural(&()), %error, "a watch failed");
                }
                tokio::time::sleep(backoff(failures)).await;
                continue;
            }
        };
        let key = Uid::from(key(&object).unwrap_or_default());
        stale.remove(&key);
        if exists {
            known.insert(key.clone());
        } else {
            known.remove(&key);
        }
        failures = 0;
        let update = convert(key, exists.then_some(object));
        updates.send(update).await.ok()?;
    }
}
