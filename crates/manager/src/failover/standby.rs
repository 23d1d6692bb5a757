//! Standing by: following the journal into this manager's own store, until it can take over.

use std::collections::VecDeque;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::task::{JoinSet, block_in_place};
use weir_client::{BUILT_IN_NAME, Client, Remote};
use weir_protocol::{Code, Error};

use super::etcd::is_full;
use super::lease::{self, Lease};
use super::shelf::{LeaseId, Member, PATIENCE, Shelf, View};
use super::{News, Peer, SNAPSHOT_SECRET, membership};
use crate::network::Network;
use weir_store::Store;

const LOOK_EVERY: Duration = Duration::from_millis(150);
const PRUNE_EVERY: Duration = Duration::from_secs(60);
/// It is sought if it has turned two callers away within this.
const KNOCKS_WITHIN: Duration = Duration::from_millis(1500);
const LONGEST_READ: Duration = Duration::from_secs(30);

pub struct Standby<'a> {
    peer: &'a Peer,
    store: Option<Store>,
    /// With what it has said of itself under it.
    lease: Option<(Arc<Lease>, Option<Member>)>,
    network: Option<Arc<Network>>,
    /// Nobody led when it last looked.
    is_leaderless: bool,
    /// Its server tells callers that etcd is full, and does not send them on to the leader.
    is_telling_of_outage: bool,
    knocks: Arc<Mutex<VecDeque<Instant>>>,
    server: JoinSet<()>,
    may_lead_from: Instant,
    prune_at: Instant,
    /// By then the leader has heard of it, and so has it in the tokens that it issues.
    known_from: Instant,
}

/// Follows as far as the view goes, and returns the position. `None` if the store needs a snapshot.
pub fn catch_up(shelf: &Shelf, store: &Store, view: &mut View) -> Result<Option<u64>, Error> {
    let position = store.standing()?.position;
    if view.head < position {
        return Err(membership::etcd_is_behind());
    }
    let Some((commits, position)) = shelf.commits(view, position)? else {
        return Ok(None);
    };
    if !commits.is_empty() {
        store.follow(&commits, position)?;
    }
    Ok(Some(position))
}

impl<'a> Standby<'a> {
    pub fn new(peer: &'a Peer, hold_back: Duration) -> Result<Self, Error> {
        let path = Some(peer.home.join(weir_store::FILE)).filter(|path| path.exists());
        let (store, now) = (
            path.map(|path| Store::open(&path)).transpose()?,
            Instant::now(),
        );
        Ok(Self {
            peer,
            store,
            lease: None,
            network: None,
            is_leaderless: false,
            is_telling_of_outage: false,
            knocks: Default::default(),
            server: JoinSet::new(),
            may_lead_from: now + hold_back,
            prune_at: now,
            known_from: now,
        })
    }

    /// Returns once it has won the election. It gives up only if trying again cannot help.
    pub async fn run(mut self, tell: &impl Fn(News)) -> Result<(Store, Arc<Lease>), Error> {
        let (mut trouble, mut failures) = (None, 0);
        loop {
            // Each failure gives the next read longer, as it may be a long one, and makes a round of the members first.
            let patience = (PATIENCE * (1 + failures / 6)).min(LONGEST_READ);
            let outcome = self.look(patience, tell).await;
            let outage = outcome
                .as_ref()
                .err()
                .filter(|error| is_full(error) && self.is_leaderless);
            if outage.is_some() != self.is_telling_of_outage {
                self.start_server(outage)?;
            }
            match outcome {
                Ok(true) => {
                    return Ok((
                        self.store.expect("it has caught up"),
                        self.lease.expect("it has won").0,
                    ));
                }
                Ok(false) => (trouble, failures) = (None, 0),
                Err(error) if error.code == Code::Conflict => return Err(error),
                Err(error) => {
                    failures += 1;
                    // An outage is told once, and not at every try.
                    let kind = (error.code, is_full(&error));
                    if trouble.replace(kind) != Some(kind) {
                        tracing::warn!(%error, "this standby cannot follow");
                    }
                    if failures > 3 {
                        tell(News::StandingBy(Some(error)));
                    }
                }
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// Says whether it now leads.
    async fn look(&mut self, patience: Duration, tell: &impl Fn(News)) -> Result<bool, Error> {
        let shelf = &self.peer.shelf;
        self.join_network()?;
        let from = self
            .store
            .as_ref()
            .map(Store::standing)
            .transpose()?
            .map(|standing| standing.position);
        let mut view = shelf.view(from, patience).await?;
        membership::check_name(shelf, &view)?;
        self.peer.note_members(&view);
        self.is_leaderless = view.leader.is_none();
        let position = self
            .store
            .as_ref()
            .map(|store| block_in_place(|| catch_up(shelf, store, &mut view)))
            .transpose()?;
        let Some(position) = position.flatten() else {
            self.lease = None;
            return self.fetch_snapshot(&view).await.map(|()| false);
        };
        let lease = self.announce(&view).await?;
        if view.leader == Some(lease) {
            return Ok(true);
        } else if view.leader.is_none() && Instant::now() >= self.may_lead_from {
            return shelf.claim(lease, &view, position).await;
        } else if view
            .leader
            .is_some_and(|leader| leader == *self.peer.last_lease.lock().expect("no holder panics"))
        {
            lease::revoke(shelf, view.leader.unwrap_or_default()).await;
        } else if Instant::now() >= self.known_from
            && view
                .members
                .first()
                .is_some_and(|(_, leader)| leader.addresses != self.peer.reach().addresses())
        {
            tell(News::StandingBy(None));
        }
        let store = self.store.as_ref().expect("it has caught up");
        let is_due = Instant::now() >= self.prune_at;
        if !block_in_place(|| {
            if is_due {
                crate::prune(store, &self.peer.config())
            } else {
                store.post()
            }
        })? && is_due
        {
            self.prune_at = Instant::now() + PRUNE_EVERY;
        }
        Ok(false)
    }

    /// It has no certificate to answer with until it has a store.
    fn join_network(&mut self) -> Result<(), Error> {
        let Some(store) = self.store.as_ref().filter(|_| self.network.is_none()) else {
            return Ok(());
        };
        let network = Network::new(self.peer.reach().clone(), store, &self.peer.home)?;
        self.peer.route.set_pin(network.built_in_pin());
        self.network = Some(network.into());
        self.start_server(None)
    }

    /// Replaces the server. With the cause of an outage it answers in the leader's place, as callers would otherwise
    /// learn only that nobody leads.
    fn start_server(&mut self, outage: Option<&Error>) -> Result<(), Error> {
        let Some(network) = self.network.clone() else {
            return Ok(());
        };
        let listener = self.peer.listener()?;
        // Dropping the old set stops its task.
        self.server = JoinSet::new();
        self.is_telling_of_outage = outage.is_some();
        if let Some(cause) = outage {
            // Clients know by its first words that their request was not taken.
            let message = format!("no manager is leading: {}", cause.message);
            self.server.spawn(crate::http::serve_outage(
                network,
                listener,
                Error {
                    message,
                    ..cause.clone()
                },
            ));
            return Ok(());
        }
        let knocks = self.knocks.clone();
        let on_knock = move || {
            let mut knocks = knocks.lock().expect("no holder panics");
            knocks.push_front(Instant::now());
            knocks.truncate(2);
        };
        self.server.spawn(crate::http::serve_standby(
            network,
            listener,
            self.peer.managers.subscribe(),
            on_knock,
        ));
        Ok(())
    }

    /// Takes a lease if it has none, and keeps what it says of itself up to date.
    async fn announce(&mut self, view: &View) -> Result<LeaseId, Error> {
        let shelf = &self.peer.shelf;
        let (lease, said) = match self.lease.take().filter(|(lease, _)| lease.is_alive()) {
            Some(held) => self.lease.insert(held),
            None => self
                .lease
                .insert((Lease::take(shelf, self.peer.runtime.handle()).await?, None)),
        };
        let is_sought = self
            .knocks
            .lock()
            .expect("no holder panics")
            .get(1)
            .is_some_and(|at| at.elapsed() < KNOCKS_WITHIN);
        let (addresses, config_digest) = (
            self.peer.reach().addresses(),
            match said {
                Some(said) => said.config_digest.clone(),
                None => weir_client::digest(format!("{:?}", self.peer.config())),
            },
        );
        let pin = self
            .network
            .as_ref()
            .map(|network| network.built_in_pin())
            .unwrap_or_default();
        let member = Member {
            addresses,
            pin,
            is_sought,
            config_digest,
        };
        if said.is_none()
            && view
                .members
                .first()
                .is_some_and(|(_, leader)| leader.config_digest != member.config_digest)
        {
            tracing::warn!(
                "this standby's configuration is not the one that the leader started with"
            );
        }
        if said.as_ref() != Some(&member) {
            shelf.announce(lease.id, &member).await?;
            if said.replace(member).is_none() {
                self.known_from = Instant::now() + 3 * super::leader::LOOK_EVERY;
            }
        }
        Ok(lease.id)
    }

    /// From the leader and not from etcd, as it has the whole history.
    async fn fetch_snapshot(&mut self, view: &View) -> Result<(), Error> {
        let Some((_, leader)) = view
            .members
            .first()
            .filter(|(lease, _)| Some(*lease) == view.leader)
        else {
            let hint = "start a manager that ran more lately, for it to copy";
            return Err(Error::new(
                Code::NotFound,
                "this manager lacks commits that etcd no longer has, and none leads",
                hint,
            ));
        };
        let (home, secret) = (&self.peer.home, self.peer.shelf.key.secret(SNAPSHOT_SECRET));
        let remote = Remote {
            addresses: leader.addresses.clone(),
            name: BUILT_IN_NAME.into(),
            pin: leader.pin.clone(),
            secret,
            failover: true,
            ..Remote::default()
        };
        tracing::info!(leader = remote.addresses[0], "fetching a snapshot");
        let cannot = |cause| Error::file("keep a snapshot in", home, cause);
        let mut draft = tempfile::Builder::new()
            .prefix("snapshot-")
            .tempfile_in(home)
            .map_err(cannot)?;
        Client::remote(remote)
            .backup(|bytes| draft.write_all(bytes).map_err(cannot))
            .await?;
        self.store = None;
        let path = home.join(weir_store::FILE);
        block_in_place(|| {
            let put_in_place = || {
                draft.as_file().sync_all()?;
                // The old store's log would be taken for the new one's.
                ["-wal", "-shm"].iter().for_each(|ending| {
                    _ = std::fs::remove_file(home.join(format!("{}{ending}", weir_store::FILE)))
                });
                draft.persist(&path)?;
                std::fs::File::open(Path::new(home))?.sync_all()
            };
            put_in_place().map_err(cannot)?;
            self.store = Some(Store::open(&path)?);
            Ok(())
        })
    }
}
