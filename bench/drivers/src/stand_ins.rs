use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::{SinkExt, StreamExt, future};
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_tungstenite::tungstenite::Message;
use weir_client::{Client, Connector, Remote, digest, new_secret};
use weir_protocol::admin::Join;
use weir_protocol::agent::*;
use weir_protocol::limits::MAX_STRANGERS_FROM_AN_ADDRESS;
use weir_protocol::units::{self, CPU, MEM, Micros};
use weir_protocol::{NodeGrant, Resources};

const JOINING_AT_ONCE: usize = 128;
/// They share one address, from which the manager takes only so many strangers.
static DIALLING: Semaphore = Semaphore::const_new(MAX_STRANGERS_FROM_AN_ADDRESS - JOINING_AT_ONCE);

/// Be many agents, each with its own credentials and TLS connection, that start no process. A task ends at once,
/// unless its command is `sleep`: then it lasts until it is stopped. `past AGO LENGTH` reports those times. Prints a line whenever all are connected
#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    join: String,
    #[arg(long)]
    nodes: usize,
    #[arg(long)]
    cpus: u64,
    #[arg(long, default_value_t = 0)]
    gpus: u64,
}

#[derive(Default)]
struct Grant {
    lasts: bool,
    /// How long ago its tasks say that they began, and how long they took.
    past: (Micros, Micros),
    running: Option<(Launch, Micros)>,
    has_gpu: bool,
}

struct StandIn {
    name: String,
    resources: Resources,
    manager: Connector,
    grants: FxHashMap<GrantId, Grant>,
    /// How many of them all are not connected.
    absent: Arc<AtomicUsize>,
    is_welcome: bool,
}

pub fn run(options: Options) -> Result<(), Box<dyn Error>> {
    weir_agent::raise_open_files()?;
    let (invitation, absent) = (
        Remote::from_token(&options.join)?,
        Arc::new(AtomicUsize::new(options.nodes)),
    );
    let join_some = async |first: usize| {
        let mut client = Client::remote(invitation.clone());
        for number in (first..options.nodes).step_by(JOINING_AT_ONCE) {
            let (name, secret) = (format!("n{number}"), new_secret());
            client
                .join(&Join {
                    name: name.clone(),
                    may_rename: false,
                    only_user: None,
                    digest: digest(&secret),
                })
                .await?;
            // The first has a resource of its own, for a task that must start while the cluster is full.
            let offers = [
                (CPU, options.cpus * 1000),
                (MEM, options.cpus << 32),
                ("gpu", options.gpus * 1000),
                ("probe", if number == 0 { 1000 } else { 0 }),
            ];
            let resources = Resources(
                offers
                    .into_iter()
                    .filter(|offer| offer.1 > 0)
                    .map(|(name, amount)| (name.into(), amount))
                    .collect(),
            );
            let manager = Connector::remote(Remote {
                secret,
                ..invitation.clone()
            });
            tokio::spawn(
                StandIn {
                    name,
                    resources,
                    manager,
                    grants: FxHashMap::default(),
                    absent: absent.clone(),
                    is_welcome: false,
                }
                .live(),
            );
        }
        Ok::<_, weir_protocol::Error>(())
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            future::try_join_all((0..JOINING_AT_ONCE).map(join_some)).await?;
            future::pending().await
        })
}

impl StandIn {
    async fn live(mut self) {
        loop {
            self.serve().await;
            self.absent.fetch_add(
                std::mem::take(&mut self.is_welcome).into(),
                Ordering::Relaxed,
            );
            sleep(weir_agent::pause_before_dialling()).await;
        }
    }

    /// Returns when the connection breaks.
    async fn serve(&mut self) -> Option<()> {
        let turn = DIALLING.acquire().await;
        let (mut socket, _) = Box::pin(weir_agent::dial(&self.manager)).await.ok()?;
        drop(turn);
        let (mut reports, mut terms) = (vec![self.hello()], Terms::default());
        let mut beat = pin!(sleep(LONGEST_SILENCE));
        loop {
            if !reports.is_empty() {
                socket
                    .send(Message::binary(encode(&std::mem::take(&mut reports))))
                    .await
                    .ok()?;
            }
            tokio::select! {
                message = socket.next() => {
                    for message in decode(&message?.ok()?.into_data()).unwrap_or(Vec::new()) {
                        if let ToAgent::Welcome(welcome) = &message {
                            terms = welcome.clone().ok()?;
                            beat.set(sleep(terms.heartbeat()));
                        }
                        self.obey(message, &mut reports);
                    }
                }
                () = &mut beat => {
                    beat.set(sleep_until(Instant::now() + terms.heartbeat()));
                    reports.push(FromAgent::Ping(units::uptime()));
                }
            }
        }
    }

    fn hello(&self) -> FromAgent {
        let state = |(&id, grant): (&GrantId, &Grant)| GrantReport {
            running: grant.running.map(|(launch, _)| launch),
            ..GrantReport::untouched(id)
        };
        FromAgent::Hello(Box::new(Hello {
            version: env!("CARGO_PKG_VERSION").into(),
            name: self.name.clone(),
            incarnation: format!("{}/1", self.name),
            labels: Default::default(),
            only_user: None,
            enforced: Vec::new(),
            condition: Condition {
                resources: self.resources.clone(),
                ..Condition::default()
            },
            grants: self.grants.iter().map(state).collect(),
            takes_program_pieces: true,
        }))
    }

    fn obey(&mut self, message: ToAgent, reports: &mut Vec<FromAgent>) {
        match message {
            ToAgent::Welcome(_) if !self.is_welcome => {
                self.is_welcome = true;
                if self.absent.fetch_sub(1, Ordering::Relaxed) == 1 {
                    println!("all connected");
                }
            }
            ToAgent::Release { grant } => _ = self.grants.remove(&grant),
            // Only a large program comes in pieces, and its tasks end at once.
            ToAgent::LaunchSentProgram {
                grant,
                tasks,
                first_open,
            } => {
                let order = Order::Launch {
                    program: None,
                    tasks,
                    first_open,
                };
                self.obey(ToAgent::Order { grant, order }, reports);
            }
            ToAgent::Order {
                grant: id,
                order: Order::Launch { program, tasks, .. },
            } => {
                let (grant, now) = (self.grants.entry(id).or_default(), units::now());
                if let Some(program) = program {
                    let number = |at: usize| {
                        program
                            .run
                            .command
                            .get(at)
                            .and_then(|text| text.lossy().parse().ok())
                            .unwrap_or(0)
                    };
                    grant.lasts = program.run.command[0].0 == b"sleep";
                    grant.past = if program.run.command[0].0 == b"past" {
                        (number(1), number(2))
                    } else {
                        (0, 0)
                    };
                }
                let started = now - grant.past.0;
                for TaskSpec { launch, .. } in tasks {
                    match grant.lasts {
                        true if grant.running.is_none() => grant.running = Some((launch, now)),
                        true => reports.push(FromAgent::Unstarted {
                            grant: id,
                            launches: vec![launch],
                            refused: false,
                        }),
                        false => reports.push(FromAgent::Exit {
                            grant: id,
                            exit: Exit {
                                ended: started + grant.past.1,
                                ..Exit::bare(launch, started, Outcome::Exited(0))
                            },
                        }),
                    }
                }
            }
            ToAgent::Order {
                grant,
                order: Order::Stop { signal, .. },
            } => {
                if let Some((launch, started)) = self
                    .grants
                    .get_mut(&grant)
                    .and_then(|grant| grant.running.take())
                {
                    let exit = Exit {
                        stopped: true,
                        ..Exit::bare(launch, started, Outcome::Signalled(signal))
                    };
                    reports.push(FromAgent::Exit { grant, exit });
                }
            }
            ToAgent::Grant {
                grant, resources, ..
            } if resources.get("gpu") > 0 => self.grants.entry(grant).or_default().has_gpu = true,
            ToAgent::List { call } => {
                let held = self
                    .grants
                    .iter()
                    .filter(|(_, grant)| grant.has_gpu)
                    .enumerate();
                let list: Vec<_> = held
                    .map(|(gpu, (&id, _))| NodeGrant {
                        id,
                        job: None,
                        gpus: vec![gpu.to_string()],
                        tasks: 1,
                    })
                    .collect();
                reports.push(FromAgent::Answer {
                    call,
                    result: Ok(encode(&list).into()),
                });
            }
            _ => {}
        }
    }
}
