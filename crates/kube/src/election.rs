//! Leader election by a Lease. Each replica judges the Lease's age by its own clock, from when it
//! last saw the Lease change.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::errors::describe;
use crate::names::NAME;

/// How long other replicas wait for a leader that has stopped renewing. This is also the default of
/// Kubernetes' own controllers.
const LEASE_DURATION_SECONDS: i32 = 15;
/// A leader that has not renewed for this long does nothing more until it has. This is well short
/// of the Lease's duration, so that two replicas never act at once.
const RENEW_DEADLINE: Duration = Duration::from_secs(8);
/// The pause between tries, and the limit on each, which leaves room for a retry before the
/// deadline.
const RETRY_PERIOD: Duration = Duration::from_secs(2);

/// The Lease's latest resource version, and when this replica first saw it.
struct Observed {
    version: Option<String>,
    at: Instant,
}

/// This replica's latest renewal of the Lease.
#[derive(Clone, Copy)]
struct Renewal {
    /// How often the Lease had changed hands.
    term: i32,
    at: Instant,
}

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

    /// Returns how often the Lease has changed hands, if this replica now holds it.
    async fn try_acquire_or_renew(&self, observed: &mut Observed) -> kube::Result<Option<i32>> {
        let mut lease = self.leases.get(NAME).await?;
        if observed.version != lease.metadata.resource_version {
            observed.version = lease.metadata.resource_version.clone();
            observed.at = Instant::now();
        }
        let spec = lease.spec.get_or_insert_default();
        let now = MicroTime(Timestamp::now());
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            let duration = spec.lease_duration_seconds.unwrap_or(0) as u64;
            let has_expired = observed.at.elapsed().as_secs() >= duration;
            if spec.holder_identity.is_some() && !has_expired {
                return Ok(None);
            }
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.unwrap_or(0) + 1);
        }
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = Some(LEASE_DURATION_SECONDS);
        spec.renew_time = Some(now);
        let written = self.replace(&lease).await?;
        let transitions = written.spec.and_then(|spec| spec.lease_transitions);
        Ok(Some(transitions.unwrap_or(0)))
    }

    /// The Lease carries the resource version that was read, so of two rivals one gets a conflict.
    async fn replace(&self, lease: &Lease) -> kube::Result<Lease> {
        self.leases
            .replace(NAME, &PostParams::default(), lease)
            .await
    }

    /// Returns only when another replica has led since this one did, as this one's state is then
    /// out of date.
    pub async fn run(&self) {
        let mut observed = Observed {
            version: None,
            at: Instant::now(),
        };
        let mut renewal: Option<Renewal> = None;
        let mut is_failing = false;
        loop {
            let asked_at = Instant::now();
            let result = timeout(RETRY_PERIOD, self.try_acquire_or_renew(&mut observed))
                .await
                .unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())));
            match result {
                Ok(term) if renewal.is_some_and(|last| term != Some(last.term)) => return,
                Ok(term) => {
                    renewal = term.map(|term| Renewal { term, at: asked_at });
                    is_failing = false;
                }
                Err(error) => {
                    if !is_failing {
                        tracing::warn!(error = describe(&error), "the Lease cannot be held");
                    }
                    is_failing = true;
                }
            }
            let leads = renewal.is_some_and(|last| last.at.elapsed() < RENEW_DEADLINE);
            self.leading.send_replace(leads);
            sleep(RETRY_PERIOD).await;
        }
    }

    /// Releases the Lease, so that another replica need not wait for it to expire.
    pub async fn resign(&self) {
        self.leading.send_replace(false);
        let _ = timeout(RETRY_PERIOD, self.release()).await;
    }

    async fn release(&self) -> kube::Result<()> {
        let mut lease = self.leases.get(NAME).await?;
        if let Some(spec) = &mut lease.spec
            && spec.holder_identity.as_ref() == Some(&self.identity)
        {
            spec.holder_identity = None;
            self.replace(&lease).await?;
        }
        Ok(())
    }
}
