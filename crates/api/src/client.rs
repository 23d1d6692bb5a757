//! The client: HTTP/1.1 over the cluster's Unix socket, where the kernel tells each side who the other is.

use std::fs::File;
use std::io::{self, ErrorKind};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use nix::unistd::{Uid, User};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use crate::output::{NEXT_HEADER, Page};
use crate::*;

/// Finds the cluster and opens connections to it.
#[derive(Clone, Debug)]
pub struct Connector(pub Home);

impl Connector {
    pub async fn connect(&self) -> Result<UnixStream, Error> {
        let home = &self.0;
        let absent =
            |cause: &io::Error| matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        let own = async { UnixStream::connect(short_path(&File::open(&home.path)?, Home::SOCKET)).await };
        let stream = match own.await {
            Err(cause) if absent(&cause) && !home.chosen => UnixStream::connect(MACHINE_SOCKET).await,
            result => result,
        };
        let stream = stream.map_err(|cause| match cause.kind() {
            _ if absent(&cause) => {
                let message = format!("no cluster is running in {}", home.path.display());
                Error::new(Code::NoCluster, message, "start one with `weir up --detach`")
            }
            ErrorKind::WouldBlock => lost(cause),
            _ => Error::file("reach the cluster in", &home.path, cause),
        })?;
        // Anyone can listen on a socket, and a submission carries the user's environment.
        let owner = Uid::from_raw(stream.peer_cred().map_err(lost)?.uid());
        if owner != Uid::effective() && !owner.is_root() {
            let name = User::from_uid(owner).ok().flatten().map_or(owner.to_string(), |user| user.name);
            let message =
                format!("this machine belongs to a cluster that runs only the tasks of user {name}");
            let hint = "ask them to stop it, or set WEIR_HOME to start one that overlaps theirs";
            return Err(Error::new(Code::Forbidden, message, hint));
        }
        Ok(stream)
    }
}

fn lost(cause: impl std::fmt::Display) -> Error {
    let message = format!("the connection to the cluster broke: {cause}");
    Error::new(Code::Unavailable, message, "check `weir jobs` before you repeat a submission")
}

fn garbled(cause: impl std::fmt::Display) -> Error {
    let hint = "restart the cluster with this version of weir";
    Error::new(Code::System, format!("the cluster's answer makes no sense: {cause}"), hint)
}

fn query(fields: &impl Serialize) -> String {
    serde_urlencoded::to_string(fields).expect("queries are flat")
}

/// Keeps one connection, and opens another after that breaks.
#[derive(Debug)]
pub struct Client {
    connector: Connector,
    connection: Option<SendRequest<Full<Bytes>>>,
}

impl Clone for Client {
    fn clone(&self) -> Self {
        Self::new(self.home().clone())
    }
}

impl Client {
    pub fn new(home: Home) -> Self {
        Self { connector: Connector(home), connection: None }
    }

    pub fn home(&self) -> &Home {
        &self.connector.0
    }

    async fn send(&mut self, method: Method, path: &str, body: Bytes) -> Result<Response<Bytes>, Error> {
        let mut connection = match self.connection.take() {
            Some(connection) if !connection.is_closed() => connection,
            _ => {
                let stream = TokioIo::new(self.connector.connect().await?);
                let (connection, driver) = http1::handshake(stream).await.map_err(lost)?;
                tokio::spawn(driver);
                connection
            }
        };
        let request = Request::builder().method(method).uri(path).header("host", "weir");
        let request = request.body(Full::new(body)).expect("paths and queries are encoded");
        connection.ready().await.map_err(lost)?;
        let (head, body) = connection.send_request(request).await.map_err(lost)?.into_parts();
        let body = body.collect().await.map_err(lost)?.to_bytes();
        self.connection = Some(connection);
        if !head.status.is_success() {
            return Err(serde_json::from_slice(&body).unwrap_or_else(|_| garbled(head.status)));
        }
        Ok(Response::from_parts(head, body))
    }

    async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<T, Error> {
        serde_json::from_slice(self.send(Method::GET, path, Bytes::new()).await?.body()).map_err(garbled)
    }

    async fn post<T: DeserializeOwned>(&mut self, path: &str, body: &impl Serialize) -> Result<T, Error> {
        let body = serde_json::to_vec(body).expect("wire types always encode");
        serde_json::from_slice(self.send(Method::POST, path, body.into()).await?.body()).map_err(garbled)
    }

    pub async fn cluster(&mut self) -> Result<Cluster, Error> {
        self.get("/v1/cluster").await
    }

    /// Reads the configuration file again. A bad one leaves the old in force.
    pub async fn reload(&mut self) -> Result<Cluster, Error> {
        self.post("/v1/cluster/reload", &()).await
    }

    pub async fn stop(&mut self, stop: &Stop) -> Result<Stopped, Error> {
        self.post("/v1/cluster/stop", stop).await
    }

    pub async fn groups(&mut self) -> Result<Vec<Group>, Error> {
        self.get("/v1/groups").await
    }

    pub async fn nodes(&mut self) -> Result<Vec<Node>, Error> {
        self.get("/v1/nodes").await
    }

    /// Returns once the job is on disk.
    pub async fn submit(&mut self, submission: &Submission) -> Result<Submitted, Error> {
        self.post("/v1/jobs", submission).await
    }

    /// One page, newest first.
    pub async fn jobs(&mut self, filter: &JobFilter) -> Result<Vec<Job>, Error> {
        self.get(&format!("/v1/jobs?{}", query(filter))).await
    }

    pub async fn job(&mut self, id: JobId) -> Result<Job, Error> {
        self.get(&format!("/v1/jobs/{id}")).await
    }

    pub async fn why(&mut self, id: JobId) -> Result<Why, Error> {
        self.get(&format!("/v1/jobs/{id}/why")).await
    }

    pub async fn tasks(&mut self, id: JobId, from: Cursor) -> Result<TaskPage, Error> {
        self.get(&format!("/v1/jobs/{id}/tasks?{}", query(&from))).await
    }

    pub async fn change(&mut self, change: &Change) -> Result<Changed, Error> {
        self.post("/v1/jobs/change", change).await
    }

    pub async fn wait(&mut self, wait: &WaitFor) -> Result<Waited, Error> {
        self.post("/v1/jobs/wait", wait).await
    }

    /// Keeps an attached job alive, and returns it when it has ended.
    pub async fn attach(&mut self, id: JobId) -> Result<Job, Error> {
        self.post(&format!("/v1/jobs/{id}/attach"), &()).await
    }

    pub async fn output(&mut self, id: JobId, wanted: &OutputQuery, from: Cursor) -> Result<Page, Error> {
        let path = format!("/v1/jobs/{id}/output?{}&{}", query(wanted), query(&from));
        let response = self.send(Method::GET, &path, Bytes::new()).await?;
        let next =
            response.headers().get(NEXT_HEADER).map(|next| serde_urlencoded::from_bytes(next.as_bytes()));
        Ok(Page { next: next.transpose().map_err(garbled)?, frames: response.into_body() })
    }

    /// Returns once the task has taken the bytes.
    pub async fn input(&mut self, id: JobId, place: &InputQuery, bytes: Bytes) -> Result<(), Error> {
        self.send(Method::POST, &format!("/v1/jobs/{id}/input?{}", query(place)), bytes).await.map(drop)
    }
}
