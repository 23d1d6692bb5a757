//! One connection to the manager.

use std::error::Error as StdError;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder, Message};
use tokio_tungstenite::{WebSocketStream, client_async_with_config};
use weir_api::agent::*;
use weir_api::units::{Micros, uptime};
use weir_api::users::NODE_HEADER;
use weir_api::{Code, Connector, Error, Stream};

use crate::Agent;
use crate::grants::Grants;

const EVENT_QUEUE: usize = 64;
const WATCH_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_secs(3600);
const MAX_JOBS_IN_A_SWEEP: usize = 100_000;

pub enum End {
    /// Dialling again would not help.
    Refused(Error),
    Broken(String),
}

impl<E: StdError> From<E> for End {
    fn from(cause: E) -> Self {
        Self::Broken(cause.to_string())
    }
}

fn refusal(error: Error) -> End {
    match error.code {
        Code::Unavailable | Code::Busy | Code::System => End::Broken(error.to_string()),
        _ => End::Refused(error),
    }
}

pub async fn dial(manager: &Connector) -> Result<WebSocketStream<Box<dyn Stream>>, End> {
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    let (stream, secret) = manager.connect().await?;
    let request = ClientRequestBuilder::new(format!("ws://weir{PATH}").parse()?)
        .with_header(VERSION_HEADER, VERSION.to_string());
    let request =
        secret.into_iter().fold(request, |request, secret| request.with_header(NODE_HEADER, secret));
    match timeout(LONGEST_SILENCE, client_async_with_config(request, stream, Some(config))).await? {
        Ok((socket, _)) => Ok(socket),
        Err(tungstenite::Error::Http(answer)) => {
            Err(refusal(serde_json::from_slice(answer.body().as_deref().unwrap_or_default())?))
        }
        Err(cause) => Err(cause.into()),
    }
}

/// Kills every task on the node, as no manager will ask after them again.
pub async fn kill_tasks(agent: &Agent) -> std::io::Result<()> {
    let (sender, mut events) = mpsc::channel(EVENT_QUEUE);
    let (mut grants, _) = Grants::recover(agent, sender).await?;
    while grants.release_all() {
        let Ok(Some(event)) = timeout(LONGEST_SILENCE, events.recv()).await else { break };
        grants.hear(event, &mut Vec::new()).await?;
    }
    Ok(())
}

/// While there is no manager, kills what supervisors leave behind as they die, which no lease would stop.
pub async fn watch_supervisors(agent: &Agent) -> std::convert::Infallible {
    loop {
        let (sender, mut events) = mpsc::channel(EVENT_QUEUE);
        if let Ok(_connected) = Grants::recover(agent, sender).await {
            events.recv().await;
        }
        // Those whose tasks have ended now sync their journals and exit.
        tokio::time::sleep(WATCH_PAUSE).await;
    }
}

/// Calls `on_welcome` once the manager has taken the node in.
pub async fn run(
    agent: &Agent,
    mut socket: WebSocketStream<Box<dyn Stream>>,
    on_welcome: impl Fn(),
) -> Result<std::convert::Infallible, End> {
    let (sender, mut events) = mpsc::channel(EVENT_QUEUE);
    let (mut grants, states) = Grants::recover(agent, sender).await?;
    let (mut told, mut answered) = (grants.condition(), uptime());
    let mut reports = vec![FromAgent::Hello(Box::new(Hello {
        version: env!("CARGO_PKG_VERSION").into(),
        name: agent.name.clone(),
        incarnation: agent.incarnation.clone(),
        labels: agent.labels.clone(),
        only_user: agent.only_user.clone(),
        enforced: agent.cgroup.enforced(),
        condition: told.clone(),
        grants: states,
    }))];
    let renew =
        |from: Micros, terms: Terms| agent.lease.renew(from + terms.lease, from + terms.lease + terms.grace);
    let (mut batch, mut heard_at, mut swept_at) = (Vec::new(), Instant::now(), None::<Instant>);
    let mut beat = std::pin::pin!(sleep_until(heard_at + LONGEST_SILENCE));
    loop {
        if !reports.is_empty() {
            for part in encode_in_parts(&reports) {
                timeout(LONGEST_SILENCE, socket.send(Message::binary(part))).await??;
            }
            reports.clear();
        }
        tokio::select! {
            message = socket.next() => {
                let Message::Binary(bytes) = message.ok_or(End::Broken("it hung up".into()))?? else { continue };
                heard_at = Instant::now();
                for message in decode::<Vec<ToAgent>>(&bytes)? {
                    match message {
                        ToAgent::Welcome(terms) => {
                            grants.terms = terms.map_err(refusal)?;
                            renew(answered, grants.terms)?;
                            beat.as_mut().reset(heard_at);
                            on_welcome();
                        }
                        ToAgent::Reprieve(terms) => renew(answered, terms)?,
                        ToAgent::Pong(sent_at) => {
                            answered = sent_at;
                            renew(answered, grants.terms)?;
                        }
                        message => grants.obey(message).await,
                    }
                }
            }
            _ = events.recv_many(&mut batch, EVENT_QUEUE) => {
                for event in batch.drain(..) {
                    grants.hear(event, &mut reports).await?;
                }
            }
            () = &mut beat => {
                if heard_at.elapsed() >= LONGEST_SILENCE {
                    return Err(End::Broken("it has gone silent".into()));
                }
                beat.as_mut().reset(Instant::now() + grants.terms.heartbeat());
                reports.push(FromAgent::Ping(uptime()));
                grants.survey_gpus().await;
                let keep = Duration::from_micros(grants.terms.keep_output);
                if swept_at.is_none_or(|at| at.elapsed() >= (keep / 2).min(LONGEST_SWEEP_PAUSE)) {
                    swept_at = Some(Instant::now());
                    grants.offer_old_output(keep, MAX_JOBS_IN_A_SWEEP);
                }
            }
        }
        // It goes first, so that the tasks that come back with it are not sent here again.
        let condition = grants.condition();
        if condition != told {
            told = condition.clone();
            reports.insert(0, FromAgent::Condition(condition));
        }
    }
}
