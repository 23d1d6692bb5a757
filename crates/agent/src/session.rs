//! One connection to the manager.

use std::error::Error as StdError;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder, Message};
use tokio_tungstenite::{WebSocketStream, client_async_with_config};
use weir_client::users::NODE_HEADER;
use weir_client::{Connector, Reached, Stream};
use weir_protocol::agent::*;
use weir_protocol::units::{Micros, uptime};
use weir_protocol::{Code, Error};

use crate::Agent;
use crate::grants::Grants;

const EVENT_QUEUE: usize = 64;
const WATCH_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_secs(3600);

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

pub type Dialled = (WebSocketStream<Box<dyn Stream>>, Option<Reached>);

pub async fn dial(manager: &Connector) -> Result<Dialled, End> {
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    let (stream, reached) = manager.connect().await?;
    let secret = reached
        .as_ref()
        .map(|reached| reached.route.remote().secret);
    let request = ClientRequestBuilder::new(format!("ws://weir{PATH}").parse()?)
        .with_header(VERSION_HEADER, VERSION.to_string());
    let request = secret.into_iter().fold(request, |request, secret| {
        request.with_header(NODE_HEADER, secret)
    });
    let upgrade = Reached::unless_replaced(
        reached.as_ref(),
        client_async_with_config(request, stream, Some(config)),
    );
    match timeout(LONGEST_SILENCE, upgrade).await?? {
        Ok((socket, _)) => Ok((socket, reached)),
        Err(tungstenite::Error::Http(answer)) => {
            reached
                .iter()
                .for_each(|reached| reached.route.learn_from(answer.headers()));
            Err(refusal(serde_json::from_slice(
                answer.body().as_deref().unwrap_or_default(),
            )?))
        }
        Err(cause) => Err(cause.into()),
    }
}

/// Kills every task on the node, as no manager will ask after them again.
pub async fn kill_tasks(agent: &Agent) -> std::io::Result<()> {
    let (sender, mut events) = mpsc::channel(EVENT_QUEUE);
    let (mut grants, _) = Grants::recover(agent, sender).await?;
    while grants.release_all() {
        let Ok(Some(event)) = timeout(LONGEST_SILENCE, events.recv()).await else {
            break;
        };
        grants.hear(event, &mut Vec::new()).await?;
    }
    Ok(())
}

/// While there is no manager, kills what supervisors leave behind as they die, which no lease would
/// stop.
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
    (mut socket, reached): Dialled,
    on_welcome: impl Fn(),
) -> Result<std::convert::Infallible, End> {
    let (sender, mut events) = mpsc::channel(EVENT_QUEUE);
    let (mut grants, states) = Grants::recover(agent, sender).await?;
    grants.survey_ports().await;
    let (mut told, mut answered) = (grants.condition(), uptime());
    let mut reports = vec![FromAgent::Hello(Box::new(Hello {
        version: env!("CARGO_PKG_VERSION").into(),
        name: agent.name.clone(),
        incarnation: agent.incarnation.clone(),
        labels: agent.labels.clone(),
        only_user: agent.only_user.clone(),
        enforced: agent.cgroups.base().enforced(),
        condition: told.clone(),
        grants: states,
        takes_program_pieces: true,
    }))];
    let renew = |from: Micros, terms: Terms| {
        agent
            .lease
            .renew(from + terms.lease, from + terms.lease + terms.grace)
    };
    let (mut batch, mut heard_at, mut swept_at) = (Vec::new(), Instant::now(), None::<Instant>);
    let mut silence = Terms {
        failover: reached
            .as_ref()
            .is_some_and(|reached| reached.route.remote().failover),
        ..Terms::default()
    }
    .silence();
    let mut beat = std::pin::pin!(sleep_until(heard_at + silence));
    loop {
        if !reports.is_empty() {
            for part in encode_in_parts(&reports) {
                timeout(silence, socket.send(Message::binary(part))).await??;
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
                            let terms = terms.map_err(refusal)?;
                            if reached.as_ref().is_some_and(|reached| !reached.accept_term(terms.term, terms.failover)) {
                                return Err(End::Broken("a later manager has taken over from this one".into()));
                            }
                            (grants.terms, silence) = (terms, terms.silence());
                            renew(answered, grants.terms)?;
                            beat.as_mut().reset(heard_at);
                            on_welcome();
                        }
                        ToAgent::Managers(all) => reached.iter().for_each(|reached| reached.route.learn(all.clone())),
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
                if heard_at.elapsed() >= silence {
                    return Err(End::Broken("it has gone silent".into()));
                }
                beat.as_mut().reset((Instant::now() + grants.terms.heartbeat()).min(heard_at + silence));
                reports.push(FromAgent::Ping(uptime()));
                // A slow driver is not the manager's silence.
                let began = Instant::now();
                grants.survey_gpus().await;
                grants.survey_ports().await;
                agent.folder.unkept.expire();
                heard_at += began.elapsed();
                let keep = Duration::from_micros(grants.terms.keep_output);
                if swept_at.is_none_or(|at| at.elapsed() >= (keep / 2).min(LONGEST_SWEEP_PAUSE)) {
                    // The first offer has every job, as some may have been purged while the node
                    // was away.
                    grants.offer_old_output(if swept_at.is_none() { Duration::ZERO } else { keep });
                    swept_at = Some(Instant::now());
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
