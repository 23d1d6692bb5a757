//! Lets this machine's users reach the manager with no set-up. The kernel says who each is, and the node vouches for it.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::unistd::Uid;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex;
use weir_api::serving::{accept_users, serve_connection};
use weir_api::users::{NODE_HEADER, USER_HEADER, Vouched, name_of, unix_groups_of};
use weir_api::{Code, Error, Reached, Route};

struct Relay {
    manager: Arc<Route>,
    user: String,
    /// Each client has a connection of its own, so the manager sees it hang up.
    onward: Mutex<Option<(SendRequest<Incoming>, Reached)>>,
}

pub async fn serve(listener: UnixListener, manager: Arc<Route>) {
    accept_users(listener, |stream, uid| serve_user(stream, uid.into(), manager.clone())).await;
}

async fn serve_user(stream: UnixStream, uid: Uid, manager: Arc<Route>) {
    let look_up = move || Some(name_of(uid)).map(|name| Vouched { unix_groups: unix_groups_of(&name), name });
    let Ok(Some(user)) = tokio::task::spawn_blocking(look_up).await else { return };
    let relay = Arc::new(Relay { manager, user: user.to_header(), onward: Mutex::new(None) });
    let service = hyper::service::service_fn(move |request| {
        let relay = relay.clone();
        async move {
            Ok::<_, Infallible>(
                relay.pass_on(request).await.map_or_else(failure, |answer| answer.map(Either::Left)),
            )
        }
    });
    serve_connection(stream, service).await;
}

impl Relay {
    async fn pass_on(&self, mut request: Request<Incoming>) -> Result<Response<Incoming>, Error> {
        // These replace any that the client sent.
        for (name, value) in [(NODE_HEADER, &self.manager.remote().secret), (USER_HEADER, &self.user)] {
            request.headers_mut().insert(name, HeaderValue::from_str(value).map_err(broken)?);
        }
        let mut onward = self.onward.lock().await;
        let (mut connection, reached) = match onward.take().filter(|(connection, _)| !connection.is_closed())
        {
            Some(connection) => connection,
            None => {
                let (stream, reached) = self.manager.connect().await?;
                let (connection, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
                tokio::spawn(driver);
                (connection, reached)
            }
        };
        connection.ready().await.map_err(broken)?;
        let answer = Reached::unless_replaced(Some(&reached), connection.send_request(request))
            .await?
            .map_err(broken)?;
        *onward = Some((connection, reached));
        Ok(answer)
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::Unavailable, format!("this machine lost the manager: {cause}"), "try again")
}

fn failure(error: Error) -> Response<Either<Incoming, Full<Bytes>>> {
    let mut answer = Response::new(Either::Right(serde_json::to_vec(&error).unwrap_or_default().into()));
    *answer.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    answer
}
