//! One connection to the manager.

use std::error::Error as StdError;

use futures_util::{SinkExt, StreamExt};
use tokio::sync::mpsc;
use tokio_tungstenite::client_async_with_config;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use weir_api::agent::*;
use weir_api::{Connector, Error};

use crate::Agent;
use crate::grants::Grants;

const EVENT_QUEUE: usize = 64;

pub enum End {
    Refused(Error),
    Broken(String),
}

pub async fn run(agent: &Agent, manager: &Connector) -> End {
    serve(agent, manager).await.map_or_else(|cause| End::Broken(cause.to_string()), End::Refused)
}

async fn serve(agent: &Agent, manager: &Connector) -> Result<Error, Box<dyn StdError + Send + Sync>> {
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    let stream = manager.connect().await?;
    let (mut socket, _) = client_async_with_config(format!("ws://weir{PATH}"), stream, Some(config)).await?;

    let (sender, mut events) = mpsc::channel(EVENT_QUEUE);
    let (mut grants, states) = Grants::recover(agent, sender).await?;
    let mut reports = vec![FromAgent::Hello(Hello {
        version: VERSION,
        name: agent.name.clone(),
        incarnation: agent.incarnation.clone(),
        resources: agent.resources.clone(),
        labels: agent.labels.clone(),
        grants: states,
    })];
    let mut batch = Vec::new();
    loop {
        if !reports.is_empty() {
            socket.send(Message::binary(encode(&reports))).await?;
            reports.clear();
        }
        tokio::select! {
            message = socket.next() => {
                let Message::Binary(bytes) = message.ok_or("it hung up")?? else { continue };
                for message in decode::<Vec<ToAgent>>(&bytes)? {
                    match message {
                        ToAgent::Welcome(Err(refusal)) => return Ok(refusal),
                        message => grants.obey(message),
                    }
                }
            }
            _ = events.recv_many(&mut batch, EVENT_QUEUE) => {
                for event in batch.drain(..) {
                    grants.hear(event, &mut reports).await?;
                }
            }
        }
    }
}
