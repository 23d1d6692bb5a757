//! One replica leads, by a Lease. Each judges its age by its own clock, from when it last saw it change.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::{NAME, describe};

const LASTS_SECONDS: i32 = 15;
/// A leader that has not renewed it for this long does nothing more until it has.
const TRUSTED_FOR: Duration = Duration::from_secs(8);
const TRY_EVERY: Duration = Duration::from_secs(2);

pub struct Election {
    leases: Api<Lease>,
    identity: String,
    leading: watch::Sender<bool>,
}

impl Election {
    /// A replica that restarts under the same identity leads again at once.
    pub fn new(client: Client, namespace: &str, identity: String) -> Self {
        Self {
            leases: Api::namespaced(client, namespace),
            identity,
            leading: watch::Sender::new(false),
        }
    }

    pub fn leading(&self) -> watch::Receiver<bool> {
        self.leading.subscribe()
    }

    /// Returns how often the Lease has changed hands, if we now hold it.
    async fn try_to_hold(&self, seen: &mut (Option<String>, Instant)) -> kube::Result<Option<i32>> {
        let mut lease = self.leases.get(NAME).await?;
        if seen.0 != lease.metadata.resource_version {
            *seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let (spec, now) = (
            lease.spec.get_or_insert_default(),
            Some(MicroTime(Timestamp::now())),
        );
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            if spec.holder_identity.is_some()
                && seen.1.elapsed().as_secs() < spec.lease_duration_seconds.unwrap_or(0) as u64
            {
                return Ok(None);
            }
            (spec.acquire_time, spec.lease_transitions) =
                (now.clone(), Some(spec.lease_transitions.unwrap_or(0) + 1));
        }
        (
            spec.holder_identity,
            spec.lease_duration_seconds,
            spec.renew_time,
        ) = (Some(self.identity.clone()), Some(LASTS_SECONDS), now);
        // It carries the version that was read, so of two rivals one gets a conflict.
        Ok(Some(
            self.leases
                .replace(NAME, &PostParams::default(), &lease)
                .await?
                .spec
                .and_then(|spec| spec.lease_transitions)
                .unwrap_or(0),
        ))
    }

    /// Returns only when another has led since this one did, as its books are then out of date.
    pub async fn run(&self) {
        let (mut seen, mut held, mut is_failing) =
            ((None, Instant::now()), None::<(i32, Instant)>, false);
        loop {
            let asked = Instant::now();
            match timeout(TRY_EVERY, self.try_to_hold(&mut seen))
                .await
                .unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())))
            {
                Ok(term) if held.is_some_and(|(ours, _)| term != Some(ours)) => return,
                Ok(term) => (held, is_failing) = (term.map(|term| (term, asked)), false),
                Err(error) if !std::mem::replace(&mut is_failing, true) => {
                    tracing::warn!(error = describe(&error), "the Lease cannot be held")
                }
                Err(_) => {}
            }
            self.leading
                .send_replace(held.is_some_and(|(_, at)| at.elapsed() < TRUSTED_FOR));
            sleep(TRY_EVERY).await;
        }
    }

    /// So that another need not wait for it to run out.
    pub async fn resign(&self) {
        self.leading.send_replace(false);
        let resign = async {
            let mut lease = self.leases.get(NAME).await.ok()?;
            let spec = lease
                .spec
                .take()
                .filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity))?;
            lease.spec = Some(LeaseSpec {
                holder_identity: None,
                ..spec
            });
            self.leases
                .replace(NAME, &PostParams::default(), &lease)
                .await
                .ok()
        };
        let _ = timeout(TRY_EVERY, resign).await;
    }
}
