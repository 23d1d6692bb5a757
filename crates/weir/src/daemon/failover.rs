//! A manager that stands by and leads in turn. Each round has a runtime of its own, so that a former leader is left with
//! no connection and no task.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use weir_client::Home;
use weir_manager::failover::{Access, News, Peer, Quota};
use weir_manager::{Manager, Settings};
use weir_protocol::Error;

use super::{
    Options, Role, Started, catch_signals, claim_machine, claim_machine_later, describe, network,
    new_runtime, reload, settle_in,
};

fn cannot_listen(cause: std::io::Error) -> Error {
    Error::system("listen", cause)
}

fn copies(sockets: &[UnixListener]) -> Result<Vec<tokio::net::UnixListener>, Error> {
    sockets
        .iter()
        .map(|socket| socket.try_clone()?.try_into())
        .collect::<Result<_, _>>()
        .map_err(cannot_listen)
}

pub fn run(
    outer: &Runtime,
    home: &Home,
    options: &Options,
    access: &Access,
    on_ready: impl FnOnce(&Started),
) -> Result<(), Error> {
    weir_agent::raise_open_files()
        .map_err(|cause| Error::system("raise the limit on open files", cause))?;
    let (listener, reach) = outer.block_on(async { network::listen(home, &options.manager) })?;
    let settings = Settings {
        config: options.manager.config.clone(),
        has_own_node: false,
        reach: Some(reach),
        orders: None,
    };
    let listener = listener.into_std().map_err(cannot_listen)?;
    let peer = Arc::new(Peer::new(
        &home.path,
        settings,
        listener,
        access,
        Quota::new(options.etcd.etcd_quota),
    )?);
    // The sockets stay open from round to round, so that no command finds the cluster gone.
    let mut sockets = Vec::new();
    let machine_socket = outer.block_on(claim_machine(Role::Manager, home, None))?;
    let mut wants_machine = machine_socket.is_none();
    let [mut hangup, mut interrupt, mut terminate] = outer.block_on(async {
        for socket in machine_socket
            .into_iter()
            .chain([settle_in(Role::Manager, home, options)?])
        {
            sockets.push(socket.into_std().map_err(cannot_listen)?);
        }
        catch_signals()
    })?;
    let mut on_ready = Some(on_ready);
    loop {
        let round = new_runtime()?;
        let (tell, mut news) = mpsc::channel(16);
        let mut leading: Option<Arc<Manager>> = None;
        let mut serving = round.spawn({
            let peer = peer.clone();
            async move { peer.serve(|news| _ = tell.try_send(news)).await }
        });
        let again = round.block_on(async {
            let relay = |socket| weir_agent::relay::serve(socket, peer.route.clone());
            let mut relays: JoinSet<_> = copies(&sockets)?.into_iter().map(relay).collect();
            let again = loop {
                tokio::select! {
                    Some(news) = news.recv() => match news {
                        News::StandingBy(trouble) => on_ready.take().into_iter().for_each(|on_ready| on_ready(&Started::Standby(trouble.clone()))),
                        News::Leading(manager) => {
                            relays.shutdown().await;
                            copies(&sockets)?.into_iter().for_each(|socket| manager.serve(socket));
                            if let Some(on_ready) = on_ready.take() {
                                on_ready(&describe(&manager, home).await.unwrap_or_else(|error| Started::Standby(Some(error))));
                            }
                            leading = Some(manager);
                        }
                    },
                    socket = claim_machine_later(home), if wants_machine => {
                        wants_machine = false;
                        let socket = [socket.into_std().map_err(cannot_listen)?];
                        for copy in copies(&socket)? {
                            match &leading {
                                Some(manager) => manager.serve(copy),
                                None => _ = relays.spawn(relay(copy)),
                            }
                        }
                        sockets.extend(socket);
                    }
                    // A standby reads the configuration as it takes over.
                    _ = hangup.recv() => reload(leading.as_ref()).await,
                    _ = interrupt.recv() => break false,
                    _ = terminate.recv() => break false,
                    ended = &mut serving => break ended.map_err(|cause| Error::system("run the manager", cause))??,
                }
            };
            if let Some(manager) = leading.take().filter(|_| !again) {
                manager.finish().await;
            }
            // Time for the last answers to reach their clients.
            tokio::time::sleep(Duration::from_millis(50)).await;
            Ok::<_, Error>(again)
        });
        drop((news, leading));
        round.shutdown_timeout(Duration::from_millis(500));
        peer.wind_up();
        if !again? {
            return Ok(());
        }
    }
}
