//! One agent's WebSocket.

use std::sync::Arc;

use axum::extract::State;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use futures_util::{SinkExt, Stream, StreamExt};
use weir_api::agent::*;
use weir_api::{Code, Error};

use super::App;
use super::extract::Checked;
use crate::{Manager, Phase};

pub async fn connect(State(manager): App, Checked(upgrade): Checked<WebSocketUpgrade>) -> Response {
    let upgrade = upgrade.read_buffer_size(READ_BUFFER_BYTES).max_message_size(MAX_MESSAGE_BYTES);
    upgrade.max_frame_size(MAX_MESSAGE_BYTES).on_upgrade(|socket| serve(manager, socket))
}

/// `None` once the connection is of no more use.
async fn receive(
    stream: &mut (impl Stream<Item = Result<Message, axum::Error>> + Unpin),
) -> Option<Vec<FromAgent>> {
    loop {
        if let Message::Binary(bytes) = stream.next().await?.ok()? {
            return decode(&bytes)
                .inspect_err(|cause| tracing::warn!("an agent sent nonsense: {cause}"))
                .ok();
        }
    }
}

async fn serve(manager: Arc<Manager>, mut socket: WebSocket) {
    let Some(FromAgent::Hello(hello)) = receive(&mut socket).await.and_then(|mut batch| batch.pop()) else {
        return;
    };
    let name = hello.name.clone();
    let joined =
        manager.engine.call(|cluster, _| Ok(check_version(&hello).and_then(|()| cluster.broker.join(hello))));
    let (node, link, mut batches) = match joined.await {
        Ok(Ok(joined)) => joined,
        Ok(Err(refusal)) => {
            return drop(socket.send(Message::binary(encode(&[ToAgent::Welcome(Err(refusal))]))).await);
        }
        // The store could not be written. The agent dials again.
        Err(_) => return,
    };
    tracing::info!("node {name} is up");
    manager.phase.send_modify(|phase| {
        if *phase == Phase::Starting {
            *phase = Phase::Ready;
        }
    });

    let (mut sink, mut stream) = socket.split();
    let write = async {
        while let Some(batch) = batches.recv().await {
            sink.send(Message::binary(encode(&batch))).await.ok()?;
        }
        Some(())
    };
    let read = async {
        while let Some(mut reports) = receive(&mut stream).await {
            for answer in reports.extract_if(.., |report| matches!(report, FromAgent::Answer { .. })) {
                if let FromAgent::Answer { call, result } = answer {
                    manager.links.answer(node, link, call, result);
                }
            }
            if !reports.is_empty() {
                manager.engine.tell(move |cluster| cluster.broker.hear(node, link, reports)).await;
            }
        }
    };
    tokio::select! {
        _ = write => {}
        () = read => {}
    }
    tracing::warn!("node {name} is down");
    manager.engine.tell(move |cluster| cluster.broker.leave(node, link)).await;
}

fn check_version(hello: &Hello) -> Result<(), Error> {
    if hello.version != VERSION {
        let message = format!("the agent speaks protocol {}, and the manager {VERSION}", hello.version);
        return Err(Error::new(Code::Conflict, message, "run the same version of weir on both"));
    }
    Ok(())
}
