//! The way to a cluster across the network, which changes as its managers come, go and take over.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::HeaderMap;

use crate::failure::lost;
use crate::{Remote, Stream};
use weir_protocol::Error;

/// With failover, every answer lists the managers' addresses here, the leader's first, with commas
/// between.
pub const MANAGERS_HEADER: &str = "weir-managers";
/// Earlier addresses are kept and all are dialled, so their number needs a bound.
const MOST_ADDRESSES: usize = 32;
/// A waiting request checks this often that its manager leads, so that it follows a takeover within
/// seconds.
const PROBE_EVERY: Duration = Duration::from_millis(1500);
/// A frozen manager never finishes a handshake, so after this long it is taken not to lead.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// A node may relay thousands of waiting requests. They share a probe's result for this long.
const PROBE_SHARED_FOR: Duration = Duration::from_millis(300);

#[derive(Debug)]
pub struct Route {
    remote: Mutex<Remote>,
    /// The file in which changes to `remote` are kept.
    file: Option<PathBuf>,
    /// When each address was last probed, and whether its manager led.
    probes: tokio::sync::Mutex<HashMap<String, (Instant, bool)>>,
}

/// The manager at the other end of a connection.
#[derive(Clone, Debug)]
pub struct Reached {
    pub route: Arc<Route>,
    address: String,
}

impl Route {
    pub fn new(remote: Remote, file: Option<PathBuf>) -> Arc<Self> {
        Arc::new(Self {
            remote: remote.into(),
            file,
            probes: Default::default(),
        })
    }

    pub fn remote(&self) -> Remote {
        self.remote.lock().expect("no holder panics").clone()
    }

    pub async fn connect(self: &Arc<Self>) -> Result<(Box<dyn Stream>, Reached), Error> {
        let (stream, address) = self.remote().connect().await?;
        Ok((
            Box::new(stream),
            Reached {
                route: self.clone(),
                address,
            },
        ))
    }

    async fn is_leading(&self, address: &str) -> bool {
        let mut probes = self.probes.lock().await;
        if let Some(&(at, leads)) = probes.get(address)
            && at.elapsed() < PROBE_SHARED_FOR
        {
            return leads;
        }
        let dialled = tokio::time::timeout(PROBE_TIMEOUT, self.remote().dial(address)).await;
        let leads = matches!(dialled, Ok(Ok(_)));
        probes.insert(address.into(), (Instant::now(), leads));
        leads
    }

    fn change(&self, change: impl FnOnce(&mut Remote)) {
        let mut remote = self.remote.lock().expect("no holder panics");
        let old = remote.clone();
        change(&mut remote);
        // A file that has gone was logged out of, and must not come back.
        if let Some(file) = &self.file
            && *remote != old
            && file.exists()
        {
            // What cannot be kept is learnt again.
            let _ = remote.save(file);
        }
    }

    /// Puts these addresses first. Earlier ones stay, as their managers may only be away.
    pub fn learn(&self, mut addresses: Vec<String>) {
        self.change(|remote| {
            remote
                .addresses
                .retain(|address| !addresses.contains(address));
            addresses.append(&mut remote.addresses);
            addresses.truncate(MOST_ADDRESSES);
            remote.addresses = addresses;
            remote.failover = true;
        });
    }

    pub fn set_pin(&self, pin: String) {
        self.change(|remote| remote.pin = pin);
    }

    pub fn learn_from(&self, headers: &HeaderMap) {
        if let Some(Ok(list)) = headers.get(MANAGERS_HEADER).map(|list| list.to_str()) {
            self.learn(list.split(',').map(String::from).collect());
        }
    }
}

impl Reached {
    /// Returns whether a node may serve this manager, which it may not once it has served a later
    /// one.
    pub fn accept_term(&self, term: u64, failover: bool) -> bool {
        let is_current = term >= self.route.remote().term;
        self.route.change(|remote| {
            if is_current {
                remote.term = term;
                remote.failover = failover;
            } else {
                // The deposed manager's address goes last.
                remote
                    .addresses
                    .sort_by_key(|address| *address == self.address);
            }
        });
        is_current
    }

    /// Returns when this manager has stopped leading. One that is frozen or cut off never says so.
    pub async fn replaced(&self) -> Error {
        loop {
            tokio::time::sleep(PROBE_EVERY).await;
            if !self.route.remote().failover {
                continue;
            }
            let is_leading = Box::pin(self.route.is_leading(&self.address)).await;
            if !is_leading {
                return lost(format!("the manager at {} no longer leads", self.address));
            }
        }
    }

    /// Waits for an answer, unless its manager stops leading.
    pub async fn unless_replaced<T>(
        reached: Option<&Self>,
        answer: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let replaced = async {
            match reached {
                Some(reached) => reached.replaced().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            answer = answer => Ok(answer),
            error = replaced => Err(error),
        }
    }
}
