//! A manager's lease on etcd. It times the takeover; safety rests on the fence around each write.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::runtime::Handle;
use weir_protocol::Error;
use weir_protocol::units::uptime;

use super::messages::{Leased, Number};
use super::shelf::{LeaseId, PATIENCE, Shelf};

const SECONDS: i64 = 3;
const RENEW_EVERY: Duration = Duration::from_millis(400);
/// Short enough to try every member before the lease ends.
const RENEWAL_PATIENCE: Duration = Duration::from_millis(700);

pub struct Lease {
    pub id: LeaseId,
    /// An uptime. etcd ends it no sooner.
    ends: AtomicU64,
}

impl Lease {
    /// It is renewed on `runtime` until it lapses or is dropped.
    pub async fn take(shelf: &Arc<Shelf>, runtime: &Handle) -> Result<Arc<Self>, Error> {
        let asked = uptime();
        let Leased { id, seconds } = shelf
            .etcd
            .call(
                "/etcdserverpb.Lease/LeaseGrant",
                Number { value: SECONDS },
                PATIENCE,
            )
            .await?;
        let lease = Arc::new(Self {
            id,
            ends: (asked + seconds as u64 * 1_000_000).into(),
        });
        let (held, shelf) = (Arc::downgrade(&lease), shelf.clone());
        runtime.spawn(async move {
            while let Some(lease) = held.upgrade().filter(|lease| lease.is_alive()) {
                let asked = uptime();
                let renewed = shelf
                    .etcd
                    .call(
                        "/etcdserverpb.Lease/LeaseKeepAlive",
                        Number { value: id },
                        RENEWAL_PATIENCE,
                    )
                    .await;
                if let Ok(Leased { seconds, .. }) = renewed {
                    let ends = asked + seconds.max(0) as u64 * 1_000_000;
                    let _ = lease
                        .ends
                        .fetch_update(Relaxed, Relaxed, |old| (uptime() < old).then_some(ends));
                }
                drop(lease);
                tokio::time::sleep(if renewed.is_ok() {
                    RENEW_EVERY
                } else {
                    RENEW_EVERY / 8
                })
                .await;
            }
        });
        Ok(lease)
    }

    pub fn is_alive(&self) -> bool {
        uptime() < self.ends.load(Relaxed)
    }

    pub fn end(&self) {
        self.ends.store(0, Relaxed);
    }
}

/// So that nobody waits for it to run out. If this fails, it runs out.
pub async fn revoke(shelf: &Shelf, id: LeaseId) {
    let _: Result<(), _> = shelf
        .etcd
        .call(
            "/etcdserverpb.Lease/LeaseRevoke",
            Number { value: id },
            RENEWAL_PATIENCE,
        )
        .await;
}
