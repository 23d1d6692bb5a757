//! The manager. One thread, the engine, owns the scheduler and the store; the HTTP API runs beside it.

mod batch;
mod broker;
mod cluster;
mod engine;
mod groups;
mod http;
mod intake;
mod jobs;
mod links;
mod live;
mod outcome;
mod outside;
mod replies;
mod store;
mod tokens;

use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use nix::unistd::{Uid, User};
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, watch};
use weir_api::limits::MAX_STREAMS;
use weir_api::{Code, Error};
use weir_config::Config;

use crate::engine::Engine;
pub use crate::http::openapi;
use crate::links::Links;
use crate::store::{Readers, Store};

/// The file in a cluster's home that is its configuration, unless another is named.
const DEFAULT_CONFIG: &str = "weir.toml";

#[derive(Clone, Debug, PartialEq)]
enum Phase {
    /// No node has joined yet, so a job would be refused for want of one.
    Starting,
    Ready,
    Stopped(Result<(), Error>),
}

/// Whoever started the cluster.
#[derive(Clone, Debug)]
struct Account {
    uid: Uid,
    name: String,
}

pub struct Manager {
    home: PathBuf,
    named_config: Option<PathBuf>,
    config: RwLock<Arc<Config>>,
    owner: Account,
    engine: Engine,
    readers: Readers,
    links: Arc<Links>,
    phase: watch::Sender<Phase>,
    /// One for each request that may stay open.
    streams: Arc<Semaphore>,
}

impl Manager {
    /// Opens the store in `home`, which the caller has locked, and takes up where the last run left off.
    pub fn start(home: &Path, named_config: Option<PathBuf>) -> Result<Arc<Self>, Error> {
        let config = Arc::new(load_config(home, named_config.as_deref())?);
        let path = home.join("weir.db");
        let (links, phase) = (Arc::new(Links::default()), watch::Sender::new(Phase::Starting));
        let engine = Engine::start(Store::open(&path)?, config.clone(), links.clone(), phase.clone())?;
        let uid = Uid::effective();
        let name = User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
        let (owner, readers, config) = (Account { uid, name }, Readers::new(path), config.into());
        let streams = Arc::new(Semaphore::new(MAX_STREAMS));
        Ok(Arc::new(Self {
            home: home.into(),
            named_config,
            config,
            owner,
            engine,
            readers,
            links,
            phase,
            streams,
        }))
    }

    /// Answers clients and agents on a socket.
    pub fn serve(self: &Arc<Self>, listener: UnixListener) {
        tokio::spawn(http::serve(self.clone(), listener));
    }

    /// Returns once a node has joined.
    pub async fn ready(&self) {
        self.reach(|phase| *phase != Phase::Starting).await;
    }

    /// Returns once `weir down` has been obeyed, or the store has failed for good.
    pub async fn stopped(&self) -> Result<(), Error> {
        match self.reach(|phase| matches!(phase, Phase::Stopped(_))).await {
            Phase::Stopped(result) => result,
            Phase::Starting | Phase::Ready => Ok(()),
        }
    }

    async fn reach(&self, is_reached: impl Fn(&Phase) -> bool) -> Phase {
        self.phase.subscribe().wait_for(is_reached).await.expect("the sender is in `self`").clone()
    }

    /// Reads the configuration again. A bad one leaves the old in force.
    pub async fn reload(self: &Arc<Self>) -> Result<(), Error> {
        let manager = self.clone();
        let config = blocking(move || load_config(&manager.home, manager.named_config.as_deref())).await;
        let config = Arc::new(config.map_err(|error| {
            Error::invalid(error.message, format!("{} (the old configuration stays in force)", error.hint))
        })?);
        let manager = self.clone();
        self.engine
            .call(move |cluster, _| {
                *manager.config.write().expect("no holder panics") = config.clone();
                cluster.configure(config);
                Ok(())
            })
            .await
    }

    pub async fn status(&self) -> Result<weir_api::Cluster, Error> {
        Ok(weir_api::Cluster {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            home: self.home.display().to_string(),
            config: config_path(&self.home, self.named_config.as_deref())
                .map(|path| path.display().to_string()),
            capacity: self.engine.call(|cluster, _| Ok(cluster.broker.capacity())).await?,
        })
    }

    fn config(&self) -> Arc<Config> {
        self.config.read().expect("no holder panics").clone()
    }
}

fn config_path(home: &Path, named: Option<&Path>) -> Option<PathBuf> {
    named.map(PathBuf::from).or_else(|| Some(home.join(DEFAULT_CONFIG)).filter(|path| path.exists()))
}

fn load_config(home: &Path, named: Option<&Path>) -> Result<Config, Error> {
    config_path(home, named).map_or(Ok(Config::default()), |path| Config::load(&path))
}

/// Runs slow work where it holds up neither the engine nor other requests.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(stopping()))
}

fn stopping() -> Error {
    Error::new(Code::Unavailable, "the cluster is stopping", "try again once it is up")
}

fn unknown_job(id: weir_api::JobId) -> Error {
    Error::new(Code::NotFound, format!("there is no job {id}"), "see `weir jobs` for the ids")
}
