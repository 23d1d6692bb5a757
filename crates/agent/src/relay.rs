//! Lets this machine's users reach the manager with no set-up. The kernel says who each user is,
//! and the node vouches for that.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::unistd::Uid;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, OnceCell, Semaphore};
use weir_client::serving::{Admission, RequestKind, Service, accept_users, serve_connection};
use weir_client::users::{
    NODE_HEADER, USER_HEADER, Vouched, chooses_a_group, look_up_groups, look_up_name,
};
use weir_client::{Reached, Route, Stream};
use weir_protocol::{Code, Error};

/// The manager takes only so many connections from one address that have not yet said whose they
/// are. A burst therefore waits here, in a queue for each user, so that it delays nobody else.
const DIALS_AT_ONCE_OF_A_USER: usize = 32;

/// Opens the connections to the manager.
struct Dialler {
    manager: Arc<Route>,
    queues: Mutex<HashMap<Uid, Arc<Semaphore>>>,
    last_failure: Mutex<Option<(Instant, Error)>>,
}

impl Dialler {
    async fn connect(&self, uid: Uid) -> Result<(Box<dyn Stream>, Reached), Error> {
        let began = Instant::now();
        let new_queue = || Arc::new(Semaphore::new(DIALS_AT_ONCE_OF_A_USER));
        let queue = self
            .queues
            .lock()
            .await
            .entry(uid)
            .or_insert_with(new_queue)
            .clone();
        let _permit = queue.acquire().await;
        // A dial can take seconds to fail, and a long queue must not wait for that again and again.
        if let Some((failed_at, error)) = &*self.last_failure.lock().await
            && *failed_at > began
        {
            return Err(error.clone());
        }
        let connected = self.manager.connect().await;
        let failure = connected
            .as_ref()
            .err()
            .map(|error| (Instant::now(), error.clone()));
        *self.last_failure.lock().await = failure;
        connected
    }
}

/// Serves one client's connection.
struct Relay {
    dialler: Arc<Dialler>,
    uid: Uid,
    admission: Mutex<Admission>,
    user: OnceCell<Vouched>,
    /// Each client has a connection of its own, so the manager sees it hang up.
    upstream: Mutex<Option<(SendRequest<Incoming>, Reached)>>,
}

pub async fn serve(listener: UnixListener, manager: Arc<Route>) {
    let dialler = Arc::new(Dialler {
        manager,
        queues: Mutex::default(),
        last_failure: Mutex::default(),
    });
    accept_users(listener, Service::Relayed, |stream, uid, admission| {
        let relay = Relay {
            dialler: dialler.clone(),
            uid,
            admission: admission.into(),
            user: OnceCell::new(),
            upstream: Mutex::default(),
        };
        serve_user(stream, relay.into())
    })
    .await;
}

async fn serve_user(stream: UnixStream, relay: Arc<Relay>) {
    let service = hyper::service::service_fn(move |request| {
        let relay = relay.clone();
        async move {
            let response = match relay.forward(request).await {
                Ok(response) => response.map(Either::Left),
                Err(error) => error_response(error),
            };
            Ok::<_, Infallible>(response)
        }
    });
    serve_connection(stream, service).await;
}

impl Relay {
    async fn vouch(&self, request: &Request<Incoming>) -> Result<Vouched, Error> {
        // Root is an administrator whatever its groups, and must be able to act while the directory
        // is down. A probe of the manager's health needs no user at all.
        let path = request.uri().path();
        if path == "/healthz" || (self.uid.is_root() && !chooses_a_group(request.method(), path)) {
            let name = if self.uid.is_root() {
                look_up_name(self.uid).await?
            } else {
                self.uid.to_string()
            };
            return Ok(Vouched {
                name,
                unix_groups: Vec::new(),
            });
        }
        let look_up = async || {
            let name = look_up_name(self.uid).await?;
            Ok(Vouched {
                unix_groups: look_up_groups(&name).await?,
                name,
            })
        };
        self.user.get_or_try_init(look_up).await.cloned()
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<AnswerBody>, Error> {
        self.admission
            .lock()
            .await
            .begin_request(RequestKind::of(request.uri().path()))?;
        let user = self.vouch(&request).await?.to_header();
        // These headers replace any that the client sent.
        for (name, value) in [
            (NODE_HEADER, &self.dialler.manager.remote().secret),
            (USER_HEADER, &user),
        ] {
            request
                .headers_mut()
                .insert(name, HeaderValue::from_str(value).map_err(broken)?);
        }
        let mut upstream = self.upstream.lock().await;
        let open = upstream.take().filter(|(sender, _)| !sender.is_closed());
        let (mut sender, reached) = match open {
            Some(open) => open,
            None => self.connect().await?,
        };
        sender.ready().await.map_err(broken)?;
        let answer = Reached::unless_replaced(Some(&reached), sender.send_request(request))
            .await?
            .map_err(broken)?;
        *upstream = Some((sender, reached.clone()));
        Ok(answer.map(|body| AnswerBody {
            body,
            replaced: Box::pin(async move { reached.replaced().await }),
        }))
    }

    async fn connect(&self) -> Result<(SendRequest<Incoming>, Reached), Error> {
        let (stream, reached) = self.dialler.connect(self.uid).await?;
        let (sender, driver) = http1::handshake(TokioIo::new(stream))
            .await
            .map_err(broken)?;
        tokio::spawn(driver);
        Ok((sender, reached))
    }
}

/// The body of the manager's answer, which may come long after its head. The body breaks off if
/// that manager stops leading.
struct AnswerBody {
    body: Incoming,
    replaced: Pin<Box<dyn Future<Output = Error> + Send>>,
}

impl Body for AnswerBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        match Pin::new(&mut self.body).poll_frame(context) {
            Poll::Pending => self
                .replaced
                .as_mut()
                .poll(context)
                .map(|error| Some(Err(error))),
            ready => ready.map_err(broken),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(
        Code::Unavailable,
        format!("this machine lost the manager: {cause}"),
        "try again",
    )
}

fn error_response(error: Error) -> Response<Either<AnswerBody, Full<Bytes>>> {
    let mut answer = Response::new(Either::Right(
        serde_json::to_vec(&error).unwrap_or_default().into(),
    ));
    answer
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if error.code == Code::Busy {
        *answer.status_mut() = StatusCode::TOO_MANY_REQUESTS;
        // A refused connection must not go on counting against its user.
        answer
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
    } else {
        *answer.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    answer
}
