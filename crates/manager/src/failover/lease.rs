//! A manager's lease on etcd. The lease only times a takeover. Safety rests on the conditions of
//! each write.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use weir_core::SECOND;
use weir_protocol::units::uptime;

use super::etcd::{EtcdError, TIMEOUT};
use super::keyspace::{Keyspace, LeaseId};
use super::messages::{LeaseResponse, NumberRequest};

/// When a leader dies, the cluster has none for about this long.
const TTL_SECONDS: i64 = 3;
/// Several renewals in a row can fail before the lease ends.
const RENEW_EVERY: Duration = Duration::from_millis(400);
/// After a failure the next member is tried almost at once.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Short enough to try every member before the lease ends.
const RENEWAL_TIMEOUT: Duration = Duration::from_millis(700);

pub struct Lease {
    pub id: LeaseId,
    /// The uptime until which the lease is sure to last. etcd ends it no sooner.
    ends_at: AtomicU64,
}

impl Lease {
    /// Takes a lease, which is renewed on `runtime` until it lapses or is dropped.
    pub async fn take(keyspace: &Arc<Keyspace>, runtime: &Handle) -> Result<Arc<Self>, EtcdError> {
        let asked_at = uptime();
        let path = "/etcdserverpb.Lease/LeaseGrant";
        let request = NumberRequest { value: TTL_SECONDS };
        let LeaseResponse { id, seconds } = keyspace.etcd.call(path, request, TIMEOUT).await?;
        let lease = Arc::new(Self {
            id,
            ends_at: (asked_at + seconds as u64 * SECOND).into(),
        });
        runtime.spawn(keep_alive(Arc::downgrade(&lease), keyspace.clone()));
        Ok(lease)
    }

    pub fn is_alive(&self) -> bool {
        uptime() < self.ends_at.load(Relaxed)
    }

    pub fn end(&self) {
        self.ends_at.store(0, Relaxed);
    }

    async fn renew(&self, keyspace: &Keyspace) -> Result<(), EtcdError> {
        let asked_at = uptime();
        let path = "/etcdserverpb.Lease/LeaseKeepAlive";
        let request = NumberRequest { value: self.id };
        let LeaseResponse { seconds, .. } =
            keyspace.etcd.call(path, request, RENEWAL_TIMEOUT).await?;
        let ends_at = asked_at + seconds.max(0) as u64 * SECOND;
        // A lease that has ended meanwhile stays ended.
        let if_alive = |old_end| (uptime() < old_end).then_some(ends_at);
        let _ = self.ends_at.fetch_update(Relaxed, Relaxed, if_alive);
        Ok(())
    }
}

async fn keep_alive(lease: Weak<Lease>, keyspace: Arc<Keyspace>) {
    while let Some(lease) = lease.upgrade().filter(|lease| lease.is_alive()) {
        let pause = match lease.renew(&keyspace).await {
            Ok(()) => RENEW_EVERY,
            Err(_) => RETRY_PAUSE,
        };
        drop(lease);
        tokio::time::sleep(pause).await;
    }
}

/// Ends a lease on etcd, so that nobody has to wait for it to run out. If this fails, it runs out.
pub async fn revoke(keyspace: &Keyspace, id: LeaseId) {
    let path = "/etcdserverpb.Lease/LeaseRevoke";
    let request = NumberRequest { value: id };
    let _: Result<(), _> = keyspace.etcd.call(path, request, RENEWAL_TIMEOUT).await;
}
