//! One agent's WebSocket.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use weir_engine::commands::{Connect, Disconnect, Report};
use weir_engine::{LinkId, node_terms};

use axum::Extension;
use axum::extract::State;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::{SinkExt, Stream, StreamExt};
use weir_core::NodeId;
use weir_protocol::agent::*;
use weir_protocol::{Code, Error};

use super::access::Machine;
use super::extract::Checked;
use super::program_pieces::PieceSender;
use super::{App, Failure};
use crate::{Manager, Phase, clock};

pub async fn connect(
    State(manager): App,
    Extension(machine): Extension<Machine>,
    headers: HeaderMap,
    Checked(upgrade): Checked<WebSocketUpgrade>,
) -> Result<Response, Failure> {
    let theirs = headers
        .get(VERSION_HEADER)
        .and_then(|version| version.to_str().ok())
        .unwrap_or("0");
    if theirs != VERSION.to_string() {
        let message = format!(
            "the agent speaks protocol {theirs}, and the manager, weir {}, speaks {VERSION}",
            env!("CARGO_PKG_VERSION")
        );
        return Err(Error::new(
            Code::Conflict,
            message,
            "run that version on the node; its tasks go on meanwhile",
        )
        .into());
    }
    let link = manager.links.next_id();
    let upgrade = upgrade
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(MAX_MESSAGE_BYTES);
    Ok(upgrade
        .max_frame_size(MAX_MESSAGE_BYTES)
        .on_upgrade(move |socket| serve(manager, machine, link, socket)))
}

/// `None` once the connection is of no more use.
async fn receive(
    stream: &mut (impl Stream<Item = Result<Message, axum::Error>> + Unpin),
) -> Option<Vec<FromAgent>> {
    loop {
        if let Message::Binary(bytes) = tokio::time::timeout(LONGEST_SILENCE, stream.next())
            .await
            .ok()??
            .ok()?
        {
            return decode(&bytes)
                .inspect_err(|cause| tracing::warn!(error = %cause, "an agent sent nonsense"))
                .ok();
        }
    }
}

async fn serve(manager: Arc<Manager>, machine: Machine, link: LinkId, mut socket: WebSocket) {
    let Some(FromAgent::Hello(hello)) =
        receive(&mut socket).await.and_then(|mut batch| batch.pop())
    else {
        return;
    };
    let mut piece_sender = PieceSender::new(&manager.encodings, hello.takes_program_pieces);
    let is_own = machine.token.is_none();
    let mut batches = manager.links.offer(link);
    let connect = Connect {
        hello: *hello,
        host: manager.hosts_of(machine.address).remove(0),
        link,
        token: machine.token.map(|(digest, _)| digest),
    };
    // While the engine is behind, the node must not take our silence for our end.
    let beat = if manager.managers.borrow().is_empty() {
        Duration::MAX
    } else {
        FAILOVER_SILENCE / 2
    };
    let mut joining = Box::pin(manager.engine.execute(connect));
    let joined = loop {
        match tokio::time::timeout(beat, &mut joining).await {
            Ok(joined) => break joined,
            Err(_) => drop(
                socket
                    .send(Message::binary(encode(&[(); 0].as_slice())))
                    .await,
            ),
        }
    };
    drop(joining);
    manager.links.withdraw(link);
    let has_store_failed = joined
        .as_ref()
        .is_err_and(|error| error.code == Code::System);
    // The manager is ready even if its store cannot be written, so that clients are told that.
    if is_own && (joined.is_ok() || has_store_failed) {
        manager.phase.send_if_modified(|phase| {
            let was_starting = *phase == Phase::Starting;
            if was_starting {
                *phase = Phase::Ready;
            }
            was_starting
        });
    }
    // Going back to the store has started every fence afresh, so the lease may start afresh too.
    if has_store_failed {
        let terms = node_terms(&manager.config(), Terms::default());
        let _ = socket
            .send(Message::binary(encode(&[ToAgent::Reprieve(terms)])))
            .await;
    }
    let (node, name) = match joined {
        Ok(joined) => joined,
        Err(refusal) => {
            return drop(
                socket
                    .send(Message::binary(encode(&[ToAgent::Welcome(Err(refusal))])))
                    .await,
            );
        }
    };
    tracing::info!(node = name, "a node is up");

    let managers = manager.managers.borrow().concat();

    if !managers.is_empty() {
        manager.links.send(node, vec![ToAgent::Managers(managers)]);
    }
    manager
        .heard_from_a_node
        .store(clock::steady(), Ordering::Relaxed);
    let (mut sink, mut stream) = socket.split();
    let last_heard = AtomicU64::new(clock::steady());
    let write = async {
        while let Some(batch) = tokio::time::timeout(beat, batches.recv())
            .await
            .unwrap_or(Some(Vec::new()))
        {
            if batch.is_empty() {
                sink.send(Message::binary(encode(&batch))).await.ok()?;
            }
            let mut left = batch.into_iter();
            while left.len() > 0 {
                for part in encode_in_parts(&piece_sender.next_run(&mut left)) {
                    sink.send(Message::binary(part)).await.ok()?;
                }
            }
        }
        Some(())
    };
    let read = async {
        while let Some(reports) = receive(&mut stream).await {
            let now = clock::steady();
            [&last_heard, &manager.heard_from_a_node]
                .iter()
                .for_each(|heard| heard.store(now, Ordering::Relaxed));
            let mut for_engine = Vec::new();
            for report in reports {
                match report {
                    FromAgent::Answer { call, result } => {
                        manager.links.answer(node, link, call, result)
                    }
                    FromAgent::Ping(sent_at) => {
                        manager.links.send(node, vec![ToAgent::Pong(sent_at)])
                    }
                    FromAgent::Stored(jobs) if jobs.is_empty() => {}
                    FromAgent::Stored(jobs) => {
                        drop(tokio::spawn(expire_output(manager.clone(), node, jobs)))
                    }
                    report => for_engine.push(report),
                }
            }
            if !for_engine.is_empty() {
                manager
                    .engine
                    .report(Report {
                        node,
                        link,
                        reports: for_engine,
                    })
                    .await;
            }
        }
    };
    tokio::select! {
        _ = write => {}
        () = read => {}
    }
    tracing::warn!(node = name, "a node is down");
    let last_heard = last_heard.into_inner();
    manager
        .engine
        .tell(Disconnect {
            node,
            link,
            last_heard,
        })
        .await;
}

async fn expire_output(manager: Arc<Manager>, node: NodeId, jobs: Vec<weir_protocol::JobId>) {
    if let Ok(gone) = manager.readers.without_output(jobs).await {
        manager.links.send(node, vec![ToAgent::Forget(gone)]);
    }
}
