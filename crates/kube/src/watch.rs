//! Follows one kind of object.

use std::fmt::Debug;
use std::time::Duration;

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use weir_manager::pods::Uid;

use crate::status;
use crate::world::News;

/// A cluster gains a kind only by an upgrade, or by new manifests.
const LOOK_FOR_A_KIND_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Required,
    /// An older cluster may lack it, and older manifests the right to list it. There are then taken to be none.
    Optional,
}

fn is_unavailable(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(error) if matches!(status(error), 403 | 404))
}

/// The library lists in pages, resumes by version, and lists again when that has expired. Whatever a new list lacks
/// went meanwhile.
pub async fn watch<K>(
    client: Client,
    kind: Kind,
    key: fn(&K) -> Option<String>,
    convert: fn(Uid, Option<K>) -> News,
    news: mpsc::Sender<News>,
) -> Option<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = watcher::watcher(Api::<K>::all(client), watcher::Config::default()).boxed();
    let (mut known, mut unlisted, mut is_listed, mut failures) = (
        FxHashSet::<Uid>::default(),
        FxHashSet::default(),
        false,
        0u32,
    );
    loop {
        let (object, is_there) = match events.next().await? {
            Ok(Event::Apply(object) | Event::InitApply(object)) => (object, true),
            Ok(Event::Delete(object)) => (object, false),
            Ok(Event::Init) => {
                unlisted = known.clone();
                continue;
            }
            Ok(Event::InitDone) => {
                for gone in unlisted.drain() {
                    known.remove(&gone);
                    news.send(convert(gone, None)).await.ok()?;
                }
                if !std::mem::replace(&mut is_listed, true) {
                    news.send(News::Listed).await.ok()?;
                }
                failures = 0;
                continue;
            }
            Err(error) if kind == Kind::Optional && is_unavailable(&error) => {
                if !is_listed {
                    tracing::info!(kind = &*K::plural(&()), %error, "a kind cannot be listed, so none is counted");
                    is_listed = true;
                    news.send(News::Listed).await.ok()?;
                }
                tokio::time::sleep(LOOK_FOR_A_KIND_EVERY).await;
                continue;
            }
            Err(error) => {
                failures += 1;
                if failures.is_power_of_two() {
                    tracing::warn!(kind = &*K::plural(&()), %error, "a watch failed");
                }
                tokio::time::sleep(Duration::from_millis(
                    fastrand::u64(250..500) << failures.min(3),
                ))
                .await;
                continue;
            }
        };
        let key = Uid::from(key(&object).unwrap_or_default());
        unlisted.remove(&key);
        if is_there {
            known.insert(key.clone())
        } else {
            known.remove(&key)
        };
        failures = 0;
        news.send(convert(key, is_there.then_some(object)))
            .await
            .ok()?;
    }
}
