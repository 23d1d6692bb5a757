//! Failover. etcd has the election and the latest commits; each manager has the whole history in a store of its own.
//! The leader is an ordinary [`Manager`], whose store commits through the journal.

mod etcd;
mod history;
mod key;
mod leader;
mod lease;
mod membership;
mod messages;
mod shelf;
mod standby;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::{oneshot, watch};
use tokio::task::block_in_place;
use weir_client::{BUILT_IN_NAME, Remote, Route};
use weir_config::Config;
use weir_protocol::Error;

pub use self::etcd::Access;
pub use self::history::Quota;
pub use self::key::Key;
use self::leader::{Reign, Writer};
pub use self::membership::leave;
use self::shelf::{LeaseId, Shelf, View};
use self::standby::Standby;
use crate::{Manager, Reach, Settings, load_config};

const RELAY_SECRET: &str = "relay";
const SNAPSHOT_SECRET: &str = "snapshot";
/// After making way for a standby, a manager gives that this long to take over.
const HOLD_BACK: Duration = Duration::from_secs(3);

pub enum News {
    /// With why it cannot follow, if it cannot. It is told again and again.
    StandingBy(Option<Error>),
    Leading(Arc<Manager>),
}

/// One of a cluster's managers, from its start to its end.
pub struct Peer {
    home: PathBuf,
    settings: Settings,
    listener: std::net::TcpListener,
    shelf: Arc<Shelf>,
    quota: Quota,
    /// For etcd alone, so that no load of requests delays a renewal of the lease.
    runtime: Runtime,
    /// The way to the leader, for this machine's users.
    pub route: Arc<Route>,
    managers: watch::Sender<Vec<Vec<String>>>,
    last_lease: Mutex<LeaseId>,
    /// The reign that is to be wound up, and what says that its store is closed.
    reign: Mutex<Option<(Arc<Reign>, oneshot::Receiver<()>)>>,
    hold_back: Mutex<Duration>,
    config: Mutex<Arc<Config>>,
}

impl Peer {
    /// The caller has locked `home`, and is not in a runtime.
    pub fn new(
        home: &Path,
        settings: Settings,
        listener: std::net::TcpListener,
        access: &Access,
        quota: Quota,
    ) -> Result<Self, Error> {
        let config = Arc::new(load_config(home, settings.config.as_deref())?).into();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("etcd")
            .enable_all()
            .build();
        let runtime = runtime.map_err(|cause| Error::system("start", cause))?;
        let shelf = Arc::new(runtime.block_on(membership::enter(home, access))?);
        let addresses = settings.reach.iter().flat_map(Reach::addresses).collect();
        let remote = Remote {
            addresses,
            name: BUILT_IN_NAME.into(),
            secret: shelf.key.secret(RELAY_SECRET),
            failover: true,
            ..Remote::default()
        };
        let (managers, last_lease, reign, hold_back) = Default::default();
        Ok(Self {
            home: home.into(),
            settings,
            listener,
            shelf,
            quota,
            runtime,
            route: Route::new(remote, None),
            managers,
            last_lease,
            reign,
            hold_back,
            config,
        })
    }

    /// As the file now is. One that has gone bad is no reason to leave the cluster without a leader.
    fn config(&self) -> Arc<Config> {
        let mut last = self.config.lock().expect("no holder panics");
        match load_config(&self.home, self.settings.config.as_deref()) {
            Ok(config) => *last = config.into(),
            Err(error) => tracing::error!(%error, "the configuration was not reloaded"),
        }
        last.clone()
    }

    fn reach(&self) -> &Reach {
        self.settings
            .reach
            .as_ref()
            .expect("a manager with failover is on the network")
    }

    fn listener(&self) -> Result<tokio::net::TcpListener, Error> {
        self.listener
            .try_clone()
            .and_then(TryInto::try_into)
            .map_err(|cause| Error::system("listen", cause))
    }

    /// Says whether they have changed.
    fn note_members(&self, view: &View) -> bool {
        let mut all = Vec::new();
        // One that has just restarted is there twice.
        for (_, member) in &view.members {
            all.extend((!all.contains(&member.addresses)).then(|| member.addresses.clone()));
        }
        self.route.learn(all.concat());
        self.managers.send_replace(all.clone()) != all
    }

    /// Stands by, and then leads. It says whether to go round again, and returns `false` after `weir down`. Either way
    /// the caller must then drop the runtime, so that every connection closes, and call [`Self::wind_up`].
    pub async fn serve(&self, tell: impl Fn(News)) -> Result<bool, Error> {
        let hold_back = std::mem::take(&mut *self.hold_back.lock().expect("no holder panics"));
        let (mut store, lease) = Standby::new(self, hold_back)?.run(&tell).await?;
        let reign = Arc::new(Reign::new(lease));
        let (in_use, closed) = oneshot::channel();
        *self.reign.lock().expect("no holder panics") = Some((reign.clone(), closed));
        let writer = Writer {
            shelf: self.shelf.clone(),
            reign: reign.clone(),
            runtime: self.runtime.handle().clone(),
            position: store.standing()?.position.into(),
            quota: self.quota,
            _in_use: in_use,
        };
        if block_in_place(|| store.lead(Box::new(writer))).is_err() {
            *self.hold_back.lock().expect("no holder panics") = HOLD_BACK;
            return Ok(true);
        }
        let own = self.reach().addresses();
        self.managers.send_modify(|all| {
            *all = [own.clone()]
                .into_iter()
                .chain(all.drain(..).filter(|other| *other != own))
                .collect()
        });
        let manager = block_in_place(|| {
            Manager::start_on(
                store,
                &self.home,
                self.settings.clone(),
                self.config(),
                self.managers.subscribe(),
            )
        })?;
        leader::admit_standbys(&manager, &self.shelf).await;
        manager.serve_network(self.listener()?);
        tracing::info!("this manager leads");
        tell(News::Leading(manager.clone()));
        tokio::select! {
            stopped = manager.stopped() => Ok(stopped.is_err()),
            never = leader::measure_history(self, &reign) => match never {},
            made_way = leader::watch(self, &manager, &reign) => {
                *self.hold_back.lock().expect("no holder panics") = if made_way { HOLD_BACK } else { Duration::ZERO };
                Ok(true)
            }
        }
    }

    /// Waits for the engine to stop, and lets the next leader in at once.
    pub fn wind_up(&self) {
        let Some((reign, closed)) = self.reign.lock().expect("no holder panics").take() else {
            return;
        };
        tracing::warn!(
            cause = reign
                .ended_by
                .get()
                .map_or("it is stopping", String::as_str),
            "this manager no longer leads"
        );
        reign.lease.end();
        *self.last_lease.lock().expect("no holder panics") = reign.lease.id;
        self.runtime
            .block_on(async { tokio::join!(closed, lease::revoke(&self.shelf, reign.lease.id)).1 });
    }
}
