//! What the manager and an agent both do with a client's connection: bound how many there are, and
//! how slow.

mod admission;

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::body::{Body, Incoming};
use hyper::service::HttpService;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::unistd::Uid;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

pub(crate) use self::admission::last_segment;
use self::admission::open_files_limit;
pub use self::admission::{Admission, RequestKind, Service};
use crate::Stream;
use weir_protocol::Error;
use weir_protocol::limits::{
    MAX_HEAD_BYTES, MAX_STRANGERS, MAX_STRANGERS_FROM_AN_ADDRESS, SLOWEST_HEAD,
};

/// Accepting fails when files run out, and that passes.
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);
/// What goes wrong at a listener does so many times a second, which must not flood the log.
const LOG_INTERVAL: Duration = Duration::from_secs(60);
/// A client hears a refusal only if it has sent its request first. This many refused connections
/// are given time for that, and the rest are closed at once, as each holds a file.
const REFUSALS_AT_ONCE: usize = 16;
/// A client sends its request straight after connecting, so it need not be given long.
const WAIT_FOR_REFUSED_REQUEST: Duration = Duration::from_millis(500);

/// Counts what each caller has in use, so that none can take all there is.
pub struct Tally<K> {
    max_each: usize,
    max_total: usize,
    counts: Mutex<Counts<K>>,
}

struct Counts<K> {
    by_key: HashMap<K, usize>,
    total: usize,
}

/// An amount that was taken from a [`Tally`], and is given back when this is dropped.
pub struct Share<K: Eq + Hash> {
    tally: Arc<Tally<K>>,
    key: K,
    amount: usize,
}

impl<K: Clone + Eq + Hash> Tally<K> {
    pub fn new(max_each: usize, max_total: usize) -> Arc<Self> {
        let counts = Counts {
            by_key: HashMap::new(),
            total: 0,
        };
        Arc::new(Self {
            max_each,
            max_total,
            counts: Mutex::new(counts),
        })
    }

    /// Returns `None` if the amount would put its caller, or all together, over the bound.
    pub fn take(self: &Arc<Self>, key: K, amount: usize) -> Option<Share<K>> {
        let mut counts = self.counts.lock().expect("no holder panics");
        let in_use = counts.by_key.get(&key).copied().unwrap_or(0);
        if in_use + amount > self.max_each || counts.total + amount > self.max_total {
            return None;
        }
        counts.by_key.insert(key.clone(), in_use + amount);
        counts.total += amount;
        Some(Share {
            tally: self.clone(),
            key,
            amount,
        })
    }
}

impl<K: Eq + Hash> Drop for Share<K> {
    fn drop(&mut self) {
        let mut counts = self.tally.counts.lock().expect("no holder panics");
        counts.total -= self.amount;
        let Some(in_use) = counts.by_key.get_mut(&self.key) else {
            return;
        };
        *in_use -= self.amount;
        if *in_use == 0 {
            counts.by_key.remove(&self.key);
        }
    }
}

/// Logs what goes wrong at one listener, but not too often.
#[derive(Default)]
struct ListenerLog {
    last_logged: Option<Instant>,
}

impl ListenerLog {
    fn warn(&mut self, cause: impl std::fmt::Display) {
        if self
            .last_logged
            .is_none_or(|at| at.elapsed() >= LOG_INTERVAL)
        {
            self.last_logged = Some(Instant::now());
            tracing::warn!(%cause, open_files_limit = open_files_limit(), "a connection was not accepted");
        }
    }
}

/// Gives each connection, with the user that the kernel says is at its other end, a task of its
/// own.
pub async fn accept_users<F: Future<Output = ()> + Send + 'static>(
    listener: UnixListener,
    service: Service,
    serve: impl Fn(UnixStream, Uid, Admission) -> F,
) {
    let refusals = Tally::new(REFUSALS_AT_ONCE, REFUSALS_AT_ONCE);
    let mut log = ListenerLog::default();
    loop {
        let accepted = listener
            .accept()
            .await
            .and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)));
        let (uid, stream) = match accepted {
            Ok((uid, stream)) => (Uid::from_raw(uid), stream),
            Err(cause) => {
                log.warn(cause);
                tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                continue;
            }
        };
        // The user's name is not looked up here, as that could hang.
        let is_admin = uid.is_root() || uid == Uid::effective();
        match Admission::new(format!("uid {uid}"), is_admin, stream.as_raw_fd(), service) {
            Ok(admission) => {
                tokio::spawn(serve(stream, uid, admission));
            }
            Err(error) => match refusals.take((), 1) {
                Some(share) => {
                    tokio::spawn(async move {
                        let _share = share;
                        let _ =
                            tokio::time::timeout(WAIT_FOR_REFUSED_REQUEST, stream.readable()).await;
                        refuse(stream, &error).await;
                    });
                }
                None => refuse(stream, &error).await,
            },
        }
    }
}

/// Gives each connection over the network a task of its own, with its share of what strangers may
/// have.
pub async fn accept_strangers<S: Send, H, F>(
    listener: TcpListener,
    shake_hands: impl Fn(TcpStream) -> H,
    serve: impl Fn(S, IpAddr, Share<IpAddr>) -> F + Clone + Send + 'static,
) where
    H: Future<Output = std::io::Result<S>> + Send + 'static,
    F: Future<Output = ()> + Send,
{
    // One user may have three quarters of the files, and strangers half of the rest.
    let from_all = MAX_STRANGERS.min(open_files_limit() / 8);
    let strangers = Tally::new(MAX_STRANGERS_FROM_AN_ADDRESS.min(from_all / 2), from_all);
    let mut log = ListenerLog::default();
    loop {
        let (stream, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(cause) => {
                log.warn(cause);
                tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                continue;
            }
        };
        let address = from.ip().to_canonical();
        let Some(share) = strangers.take(address, 1) else {
            log.warn(format_args!(
                "too many have shown no token yet, the latest from {address}"
            ));
            continue;
        };
        if stream.set_nodelay(true).is_err() {
            continue;
        }
        let handshake = tokio::time::timeout(SLOWEST_HEAD, shake_hands(stream));
        let serve = serve.clone();
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = handshake.await {
                serve(stream, address, share).await;
            }
        });
    }
}

async fn refuse(mut stream: UnixStream, error: &Error) {
    let body = serde_json::to_string(error).expect("it is plain text");
    let head =
        "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\ncontent-type: application/json";
    let response = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    // A new socket always has room for the response, so this does not wait.
    let _ = stream.write_all(response.as_bytes()).await;
}

/// Answers requests until the client hangs up, or is too slow with the next.
pub async fn serve_connection<S>(stream: impl Stream + 'static, service: S)
where
    S: HttpService<
            Incoming,
            Error: Into<Box<dyn std::error::Error + Send + Sync>>,
            ResBody: 'static,
        >,
    <S::ResBody as Body>::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    let mut server = hyper::server::conn::http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(SLOWEST_HEAD)
        .max_buf_size(MAX_HEAD_BYTES);
    // A client that breaks off has nobody to be told.
    let _ = server
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await;
}
