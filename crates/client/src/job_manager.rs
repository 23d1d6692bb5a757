//! A job manager's side of one job.

use std::collections::VecDeque;
use std::time::Duration;

use hyper::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::url::{query, segment};
use crate::{Client, Key, patiently};
use weir_protocol::agent::TASK_TOKEN_VARIABLE;
use weir_protocol::grants::*;
use weir_protocol::limits::MAX_EVENT_WAIT_SECONDS;
use weir_protocol::{Code, Error};

/// The lease is renewed this many times in its length, so that one renewal may fail.
const RENEWALS_PER_LEASE: f64 = 3.0;

/// Every call rides out a restart of the cluster, and takes effect once. The lease is renewed until
/// this is dropped, so a job that is not closed ends when its lease does.
#[derive(Debug)]
pub struct JobManager {
    pub job: Opened,
    client: Client,
    cursor: u64,
    unread: VecDeque<Event>,
    has_ended: bool,
    _renewal: JoinSet<()>,
}

impl JobManager {
    /// Opens a job, or with `adopt` takes one over. Its events are then read again from the first.
    pub async fn open(mut client: Client, mut opening: Opening) -> Result<Self, Error> {
        opening.task_token = opening
            .task_token
            .or(std::env::var(TASK_TOKEN_VARIABLE).ok());
        // Fails at once if there is no cluster, which the write would wait for.
        client.cluster().await?;
        let job: Opened = write(&mut client, Method::POST, "/v1/jobs/open", &opening).await?;
        let mut renewal = JoinSet::new();
        renewal.spawn(keep_renewing(client.clone(), job.clone()));
        Ok(Self {
            job,
            client,
            cursor: 0,
            unread: VecDeque::new(),
            has_ended: false,
            _renewal: renewal,
        })
    }

    async fn post<T: DeserializeOwned>(
        &mut self,
        verb: &str,
        body: &impl Serialize,
    ) -> Result<T, Error> {
        write(
            &mut self.client,
            Method::POST,
            &format!("/v1/jobs/{}/{verb}", self.job.id),
            body,
        )
        .await
    }

    /// Makes, raises or lowers the request of this name.
    pub async fn request(&mut self, name: &str, request: &Request) -> Result<Requested, Error> {
        let path = format!("/v1/jobs/{}/requests/{}", self.job.id, segment(name));
        write(&mut self.client, Method::PUT, &path, request).await
    }

    /// Waits for the next event. After [`Event::Ended`] there is none.
    pub async fn next_event(&mut self) -> Result<Option<Event>, Error> {
        while self.unread.is_empty() && !self.has_ended {
            let wanted = EventQuery {
                cursor: Some(self.cursor),
                wait: Some(MAX_EVENT_WAIT_SECONDS),
            };
            let path = format!("/v1/jobs/{}/events?{}", self.job.id, query(&wanted));
            let page: Events = patiently(async || self.client.get(&path).await, |_| ()).await?;
            self.unread = page.events.into();
            self.cursor = page.cursor;
            self.has_ended = page.ended;
        }
        Ok(self.unread.pop_front())
    }

    pub async fn holdings(&mut self) -> Result<Holdings, Error> {
        patiently(async || self.client.holdings(self.job.id).await, |_| ()).await
    }

    /// Goes on from a cursor, such as that of [`Self::holdings`].
    pub fn seek(&mut self, cursor: u64) {
        self.unread = VecDeque::new();
        self.cursor = cursor;
        self.has_ended = false;
    }

    /// Launches all of the tasks or none, and returns their numbers.
    pub async fn launch(&mut self, tasks: Vec<Launch>) -> Result<Vec<u32>, Error> {
        self.post("launch", &Launches { tasks })
            .await
            .map(|Launched { tasks }| tasks)
    }

    pub async fn stop(&mut self, tasks: &StopTasks) -> Result<Done, Error> {
        self.post("stop", tasks).await
    }

    pub async fn give_back(&mut self, grants: &Return) -> Result<Done, Error> {
        self.post("return", grants).await
    }

    pub async fn answer_recall(&mut self, answer: &RecallAnswer) -> Result<Done, Error> {
        self.post("recall", answer).await
    }

    /// Stops any tasks, returns every grant, and ends the job.
    pub async fn close(mut self, closing: &Closing) -> Result<Done, Error> {
        self.post("close", closing).await
    }
}

async fn write<T: DeserializeOwned>(
    client: &mut Client,
    method: Method,
    path: &str,
    body: &impl Serialize,
) -> Result<T, Error> {
    let key = Key::fresh();
    patiently(
        async || client.write(method.clone(), path, Some(&key), body).await,
        |_| (),
    )
    .await
}

async fn keep_renewing(mut client: Client, job: Opened) {
    loop {
        tokio::time::sleep(Duration::from_secs_f64(job.lease / RENEWALS_PER_LEASE)).await;
        let renewed = client
            .post::<Done>(&format!("/v1/jobs/{}/renew", job.id), &Done {})
            .await;
        if renewed.is_err_and(|error| error.code == Code::JobEnded) {
            return;
        }
    }
}
