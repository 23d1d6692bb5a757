//! What the manager and an agent both do with a client's connection: bound how many there are, and how slow.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::service::HttpService;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::limits::{
    MAX_CONNECTIONS_OF_A_USER, MAX_HEAD_BYTES, MAX_STRANGERS, MAX_STRANGERS_FROM_AN_ADDRESS, SLOWEST_HEAD,
};
use crate::{Code, Error, Stream};

/// Accepting fails when files run out, and that passes.
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

/// Counts what each caller has in use, so that none can take all there is.
pub struct Tally<K> {
    each: usize,
    all: usize,
    counts: Mutex<(HashMap<K, usize>, usize)>,
}

/// Gives its part back when it is dropped.
pub struct Share<K: Eq + Hash>(Arc<Tally<K>>, K, usize);

impl<K: Clone + Eq + Hash> Tally<K> {
    pub fn new(each: usize, all: usize) -> Arc<Self> {
        Arc::new(Self { each, all, counts: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, key: K, amount: usize) -> Option<Share<K>> {
        let (counts, total) = &mut *self.counts.lock().expect("no holder panics");
        if counts.get(&key).unwrap_or(&0) + amount > self.each || *total + amount > self.all {
            return None;
        }
        *counts.entry(key.clone()).or_default() += amount;
        *total += amount;
        Some(Share(self.clone(), key, amount))
    }
}

impl<K: Eq + Hash> Drop for Share<K> {
    fn drop(&mut self) {
        let (counts, total) = &mut *self.0.counts.lock().expect("no holder panics");
        *total -= self.2;
        if counts.get_mut(&self.1).is_some_and(|count| std::mem::replace(count, *count - self.2) == self.2) {
            counts.remove(&self.1);
        }
    }
}

/// Gives each connection, with the user that the kernel says is at its other end, a task of its own.
pub async fn accept_users<F: Future<Output = ()> + Send + 'static>(
    listener: UnixListener,
    serve: impl Fn(UnixStream, u32) -> F,
) {
    let connections = Tally::new(MAX_CONNECTIONS_OF_A_USER, usize::MAX);
    loop {
        let accepted =
            listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)));
        let Ok((uid, stream)) = accepted else {
            tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            continue;
        };
        match connections.take(uid, 1) {
            Some(share) => {
                let served = serve(stream, uid);
                tokio::spawn(async move { (served.await, share) });
            }
            None => turn_away(stream).await,
        }
    }
}

/// Gives each connection over the network a task of its own, with its share of what strangers may have.
pub async fn accept_strangers<S: Send, H, F>(
    listener: TcpListener,
    shake_hands: impl Fn(TcpStream) -> H,
    serve: impl Fn(S, IpAddr, Share<IpAddr>) -> F + Clone + Send + 'static,
) where
    H: Future<Output = std::io::Result<S>> + Send + 'static,
    F: Future<Output = ()> + Send,
{
    let strangers = Tally::new(MAX_STRANGERS_FROM_AN_ADDRESS, MAX_STRANGERS);
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            continue;
        };
        let address = from.ip().to_canonical();
        let Some(share) = strangers.take(address, 1).filter(|_| stream.set_nodelay(true).is_ok()) else {
            continue;
        };
        let (handshake, serve) = (tokio::time::timeout(SLOWEST_HEAD, shake_hands(stream)), serve.clone());
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = handshake.await {
                serve(stream, address, share).await;
            }
        });
    }
}

async fn turn_away(mut stream: UnixStream) {
    let message = format!("you already have {MAX_CONNECTIONS_OF_A_USER} connections to the cluster");
    let body =
        serde_json::to_string(&Error::new(Code::Busy, message, "close some")).expect("it is plain text");
    let head = "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\ncontent-type: application/json";
    // A new socket always has room for this.
    let _ =
        stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await;
}

/// Answers requests until the client hangs up, or is too slow with the next.
pub async fn serve_connection<S>(stream: impl Stream + 'static, service: S)
where
    S: HttpService<Incoming, Error: Into<Box<dyn std::error::Error + Send + Sync>>, ResBody: 'static>,
    <S::ResBody as Body>::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(SLOWEST_HEAD).max_buf_size(MAX_HEAD_BYTES);
    // A client that breaks off has nobody to be told.
    let _ = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}
