//! The node's grants: which supervisor and which GPUs each has.

mod output;
mod ports;
mod recovery;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use weir_protocol::agent::{
    CallId, Condition, FromAgent, GrantId, GrantState, Launch, Order, Program, TaskSpec, Terms,
    ToAgent, decode, encode,
};
use weir_protocol::supervisor::VERSION;
use weir_protocol::units::{CPU, GPU, MEM};
use weir_protocol::{NodeGrant, Resources};

use crate::Agent;
use crate::cgroups::Limits;
use crate::gpus::Gpu;
use crate::health::Health;
use crate::journal::Replay;
use crate::link::{Binding, Command};
use crate::process_tree::kill_orphans;
use crate::slot::{Event, Slot, SlotId};

/// Starting a supervisor takes a millisecond, so this many are kept for the next grants.
const MAX_IDLE_SLOTS: usize = 128;
/// The manager grants refused room again at once, so refusals are slowed.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// A sound supervisor answers within milliseconds.
const STUCK_AFTER: Duration = Duration::from_secs(3);

struct Grant {
    slot: SlotId,
    gpus: Vec<String>,
    /// The grant that it is inside, if it has some of that one's GPUs to itself.
    borrows_from: Option<GrantId>,
    /// Launches that have been neither finished nor handed back.
    open: BTreeSet<u32>,
    released: bool,
    /// A launch has been refused for the supervisor's version. That launch may have brought the
    /// program, so the launches behind it are refused too.
    refuses_launches: bool,
}

impl Grant {
    /// One of the grant's GPUs that is not among those present.
    fn lost_gpu(&self, present: &[Gpu]) -> Option<&String> {
        self.gpus
            .iter()
            .find(|&name| present.iter().all(|gpu| gpu.name != *name))
    }
}

/// After a crash, a grant that has ended may name a GPU that another has by now.
fn is_granted(grants: &HashMap<GrantId, Grant>, gpu: &Gpu) -> bool {
    grants.values().any(|grant| grant.gpus.contains(&gpu.name))
}

pub struct Grants<'a> {
    agent: &'a Agent,
    grants: HashMap<GrantId, Grant>,
    /// The supervisors that live.
    slots: HashMap<SlotId, Slot>,
    idle: Vec<SlotId>,
    /// Those that have refused a task, and are not used again.
    spoilt: BTreeSet<SlotId>,
    /// As last surveyed, with `is_in_use` only for those that no grant has.
    gpus: Result<Vec<Gpu>, String>,
    health: Health,
    /// The last program that came in pieces, and the pieces of the next.
    sent_program: Option<Arc<Program>>,
    program_pieces: Vec<u8>,
    ports_in_use: Vec<u16>,
    pub terms: Terms,
    events: mpsc::Sender<Event>,
    tasks: JoinSet<()>,
}

impl<'a> Grants<'a> {
    fn new(agent: &'a Agent, events: mpsc::Sender<Event>) -> Self {
        Self {
            agent,
            grants: HashMap::new(),
            slots: HashMap::new(),
            idle: Vec::new(),
            spoilt: BTreeSet::new(),
            gpus: Ok(Vec::new()),
            health: Health::default(),
            sent_program: None,
            program_pieces: Vec::new(),
            ports_in_use: Vec::new(),
            terms: Terms::default(),
            events,
            tasks: JoinSet::new(),
        }
    }

    /// Reads a journal. If its supervisor died under a task, the task's processes are gone on
    /// return.
    async fn replay(&self, id: SlotId) -> io::Result<Option<Replay>> {
        let Some(mut replay) = Replay::read(&self.agent.folder.journal(id))? else {
            return Ok(None);
        };
        if !self.slots.contains_key(&id) && replay.state.running.is_some() {
            if replay.binding.incarnation == self.agent.incarnation {
                let (supervisor, cgroup) = (replay.supervisor, replay.binding.cgroup.clone());
                spawn_blocking(move || kill_orphans(supervisor, &cgroup)).await?;
            }
            replay.lose_running_task();
        }
        Ok(Some(replay))
    }

    /// Also fails the tasks whose GPUs have gone.
    pub async fn survey_gpus(&mut self) {
        let gpus = self.agent.gpus.clone();
        if !gpus.has_any() {
            return;
        }
        self.gpus = spawn_blocking(move || gpus.survey())
            .await
            .unwrap_or_else(|cause| Err(cause.to_string()));
        let Ok(gpus) = &mut self.gpus else { return };
        for gpu in gpus.iter_mut() {
            if is_granted(&self.grants, gpu) {
                gpu.is_in_use = false;
            }
        }
        for grant in self.grants.values().filter(|grant| !grant.open.is_empty()) {
            if let Some(name) = grant.lost_gpu(gpus)
                && let Some(slot) = self.slots.get(&grant.slot)
            {
                let cause = format!("its GPU {name} has gone from {}", self.agent.name);
                slot.send(Command::Fail(cause));
            }
        }
    }

    pub async fn survey_ports(&mut self) {
        self.ports_in_use = spawn_blocking(ports::in_use).await.unwrap_or_default();
    }

    pub fn condition(&mut self) -> Condition {
        let (withheld, offered): (Vec<_>, Vec<_>) =
            self.gpus.iter().flatten().partition(|gpu| gpu.is_in_use);
        let mut resources = self.agent.resources.clone();
        resources
            .0
            .extend((!offered.is_empty()).then(|| (GPU.into(), offered.len() as u64 * 1000)));
        let fault = self
            .gpus
            .as_ref()
            .err()
            .cloned()
            .or_else(|| self.health.fault(&self.agent.folder));
        Condition {
            resources,
            withheld_gpus: withheld.len() as u64,
            fault,
            ports_in_use: self.ports_in_use.clone(),
            process_ids: self.agent.cgroups.process_ids(),
        }
    }

    pub async fn obey(&mut self, message: ToAgent) {
        while self.tasks.try_join_next().is_some() {}
        match message {
            ToAgent::Grant {
                grant,
                resources,
                token,
                host,
                user,
            } => {
                if let Some(host) = host {
                    self.await_start(host).await;
                } else if resources.get(GPU) > 0 {
                    self.survey_gpus().await;
                }
                if let Err(cause) = self.accept(grant, &resources, token, host, user) {
                    tracing::error!(grant, error = %cause, "a grant cannot be taken");
                }
            }
            ToAgent::Order { grant, order } => self.pass_on(grant, order),
            ToAgent::Release { grant } => self.release(grant),
            ToAgent::Read { call, log, offset } => self.read(call, log, offset),
            ToAgent::List { call } => self.list(call),
            ToAgent::Forget(jobs) => self.forget(jobs),
            ToAgent::ProgramPiece { bytes, is_last } => self.take_program_piece(&bytes, is_last),
            ToAgent::LaunchSentProgram {
                grant,
                tasks,
                first_open,
            } => {
                self.launch_sent_program(grant, tasks, first_open);
            }
            ToAgent::Managers(_)
            | ToAgent::Welcome(_)
            | ToAgent::Pong(_)
            | ToAgent::Reprieve(_) => {}
        }
    }

    /// Notes what an event means for the grants, and adds what the manager must hear to `reports`.
    pub async fn hear(&mut self, event: Event, reports: &mut Vec<FromAgent>) -> io::Result<()> {
        match event {
            Event::Reports(mut batch) => {
                for report in &batch {
                    match report {
                        FromAgent::Exit { grant, exit } => self.close(*grant, &[exit.launch]),
                        FromAgent::Unstarted {
                            grant,
                            launches,
                            refused,
                        } => {
                            self.spoilt.extend(
                                self.grants
                                    .get(grant)
                                    .filter(|_| *refused)
                                    .map(|grant| grant.slot),
                            );
                            self.close(*grant, launches);
                        }
                        FromAgent::Condition(condition) => condition
                            .fault
                            .iter()
                            .for_each(|cause| self.health.note_failure(cause.clone())),
                        _ => {}
                    }
                }
                batch.retain(|report| !matches!(report, FromAgent::Condition(_)));
                reports.extend(batch);
            }
            Event::Woke(slot) => reports.extend(self.take_stock(slot).await?),
            Event::Died(slot) => {
                self.slots.remove(&slot);
                self.idle.retain(|&idle| idle != slot);
                let report = self.take_stock(slot).await?;
                if report.is_none() {
                    self.retire(slot);
                }
                reports.extend(report);
            }
        }
        Ok(())
    }

    /// Goes by the journal of a supervisor that has died or was stuck, if it has a grant.
    async fn take_stock(&mut self, slot: SlotId) -> io::Result<Option<FromAgent>> {
        let Some((&id, grant)) = self.grants.iter().find(|(_, grant)| grant.slot == slot) else {
            return Ok(None);
        };
        tracing::warn!(grant = id, "a supervisor died, or was stuck");
        let mut ended: Vec<_> = grant.open.iter().copied().collect();
        let state = self
            .replay(slot)
            .await?
            .map(|replay| replay.state)
            .filter(|state| state.grant == id);
        let state = state.unwrap_or(GrantState::untouched(id));
        ended.retain(|&launch| Some(launch) != state.running);
        self.grants
            .entry(id)
            .and_modify(|grant| grant.open.extend(state.running));
        self.close(id, &ended);
        Ok(Some(FromAgent::Broken(state)))
    }

    fn accept(
        &mut self,
        id: GrantId,
        resources: &Resources,
        token: String,
        host: Option<GrantId>,
        user: Option<String>,
    ) -> io::Result<()> {
        // An idle supervisor exits when the agent goes. The manager repeats a grant once it has its
        // exits.
        if self
            .grants
            .get(&id)
            .is_some_and(|grant| !self.slots.contains_key(&grant.slot))
        {
            self.release(id);
        }
        let wanted = (resources.get(GPU) / 1000) as usize;
        let (parent, reserves_memory, gpus) = match host {
            Some(host) => self
                .part_of(host, wanted)
                .map(|(host, gpus)| (host.cgroup, host.reserves_memory, gpus))?,
            None => {
                let free = self
                    .gpus
                    .iter()
                    .flatten()
                    .filter(|gpu| !gpu.is_in_use && !is_granted(&self.grants, gpu));
                (
                    self.agent.cgroups.of_user(user.as_deref()),
                    resources.get(MEM) > 0,
                    free.take(wanted).map(|gpu| gpu.name.clone()).collect(),
                )
            }
        };
        if self.grants.contains_key(&id) {
            return Ok(());
        } else if gpus.len() < wanted {
            return Err(io::Error::other("its GPUs are still in use"));
        } else if let Some(fault) = self.health.fault(&self.agent.folder) {
            return Err(io::Error::other(fault));
        }
        let slot = self.idle.pop().map_or_else(|| self.start_slot(), Ok);
        let slot = slot.inspect_err(|cause| {
            self.health
                .note_failure(format!("cannot start a supervisor: {cause}"))
        })?;
        self.slots[&slot].wake();
        self.slots[&slot].send(Command::Bind(Box::new(Binding {
            version: VERSION,
            grant: id,
            host,
            has_own_gpus: wanted > 0,
            gpus: gpus.clone(),
            token,
            gpu_variables: self.agent.gpus.variables(&gpus),
            cgroup: parent.child(slot),
            limits: Limits {
                cpu: if host.is_some() {
                    0
                } else {
                    resources.get(CPU)
                },
                memory: resources.get(MEM),
                processes: self.terms.max_processes,
            },
            reserves_memory,
            max_output: self.terms.max_output,
            max_output_per_user: self.terms.max_output_per_user,
            min_free_disk: self.terms.min_free_disk,
            journal: self.agent.folder.journal(slot).into_os_string().into(),
            only_user: self.agent.only_user.clone(),
            lease: self.agent.folder.lease().into_os_string().into(),
            node: self.agent.name.clone(),
            incarnation: self.agent.incarnation.clone(),
            logs: self.agent.folder.logs().into_os_string().into(),
            open_files: self.agent.open_files,
        })));
        self.grants.insert(
            id,
            Grant {
                slot,
                gpus,
                borrows_from: host.filter(|_| wanted > 0),
                open: BTreeSet::new(),
                released: false,
                refuses_launches: false,
            },
        );
        Ok(())
    }

    /// A grant's cgroup is there once its journal has a start. It is late only if the grant is a
    /// moment old.
    async fn await_start(&self, id: GrantId) {
        let Some(journal) = self
            .grants
            .get(&id)
            .map(|grant| self.agent.folder.journal(grant.slot))
        else {
            return;
        };
        let has_started = |replay: Replay| replay.state.grant == id && replay.started > 0;
        let deadline = tokio::time::Instant::now() + STUCK_AFTER;
        while tokio::time::Instant::now() < deadline
            && !Replay::read(&journal)
                .ok()
                .flatten()
                .is_some_and(has_started)
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// What a grant was bound to, and some of its GPUs that no other inside it has, or if none are
    /// wanted, all.
    fn part_of(&self, id: GrantId, wanted: usize) -> io::Result<(Binding, Vec<String>)> {
        let host = self
            .grants
            .get(&id)
            .filter(|host| !host.open.is_empty())
            .ok_or_else(|| io::Error::other("its host has ended"))?;
        let is_lent = |gpu: &&String| {
            wanted > 0
                && self
                    .grants
                    .values()
                    .any(|other| other.borrows_from == Some(id) && other.gpus.contains(gpu))
        };
        let gpus = host
            .gpus
            .iter()
            .filter(|gpu| !is_lent(gpu))
            .take(if wanted > 0 { wanted } else { usize::MAX });
        let bound = Replay::read(&self.agent.folder.journal(host.slot))?
            .ok_or_else(|| io::Error::other("its host is stuck"))?;
        Ok((*bound.binding, gpus.cloned().collect()))
    }

    fn start_slot(&mut self) -> io::Result<SlotId> {
        let id = fastrand::u64(..);
        let slot = Slot::start(&self.agent.folder, id, self.events.clone(), &mut self.tasks);
        self.slots
            .insert(id, slot.inspect_err(|_| self.agent.folder.remove_slot(id))?);
        Ok(id)
    }

    /// Gives an order to the grant's supervisor, or else refuses it.
    fn pass_on(&mut self, id: GrantId, order: Order) {
        let grant = self.grants.get_mut(&id).filter(|grant| !grant.released);
        let Some(grant) = grant else {
            return self.refuse(id, order);
        };
        let Some(slot) = self.slots.get(&grant.slot) else {
            return self.refuse(id, order);
        };
        let is_understood = slot.understands(&order);
        if let Order::Launch { tasks, .. } = &order {
            // A refusal recalls the grant, and so retires an old supervisor once its task has
            // ended. An outside job manager's grant is spared where it can be, as a recall would
            // put a deadline on its running task.
            let is_batch = tasks.iter().all(|task| task.own.is_none());
            if !is_understood || (slot.is_outdated() && is_batch) {
                grant.refuses_launches = true;
            }
            let has_lost_gpu = self.agent.gpus.has_any()
                && self
                    .gpus
                    .as_ref()
                    .is_ok_and(|gpus| grant.lost_gpu(gpus).is_some());
            if grant.refuses_launches || has_lost_gpu {
                return self.refuse(id, order);
            }
            grant.open.extend(tasks.iter().map(|task| task.launch));
        } else if !is_understood {
            return self.refuse(id, order);
        }
        slot.send(Command::Order(order));
    }

    fn take_program_piece(&mut self, bytes: &[u8], is_last: bool) {
        self.program_pieces.extend_from_slice(bytes);
        if is_last {
            let program = decode(&std::mem::take(&mut self.program_pieces));
            self.sent_program = program
                .inspect_err(|cause| tracing::error!(error = %cause, "cannot read a program"))
                .ok();
        }
    }

    fn launch_sent_program(&mut self, id: GrantId, tasks: Vec<TaskSpec>, first_open: Launch) {
        let order = Order::Launch {
            program: self.sent_program.clone(),
            tasks,
            first_open,
        };
        match self.sent_program {
            Some(_) => self.pass_on(id, order),
            None => self.refuse(id, order),
        }
    }

    fn refuse(&mut self, id: GrantId, order: Order) {
        if let Some(refusal) = order.refusal(id) {
            self.report_later(async {
                if matches!(refusal, FromAgent::Unstarted { .. }) {
                    tokio::time::sleep(REFUSAL_DELAY).await;
                }
                refusal
            });
        }
    }

    /// Says whether any grant is left.
    pub fn release_all(&mut self) -> bool {
        self.grants
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.release(id));
        !self.grants.is_empty()
    }

    fn list(&mut self, call: CallId) {
        let view = |(&id, grant): (&GrantId, &Grant)| NodeGrant {
            id,
            job: None,
            gpus: grant.gpus.clone(),
            tasks: grant.open.len() as u64,
        };
        let mut grants: Vec<_> = self.grants.iter().map(view).collect();
        grants.sort_by_key(|grant| grant.id);
        self.report_later(async move {
            FromAgent::Answer {
                call,
                result: Ok(encode(&grants).into()),
            }
        });
    }

    fn report_later(&mut self, report: impl Future<Output = FromAgent> + Send + 'static) {
        let events = self.events.clone();
        self.tasks
            .spawn(async move { drop(events.send(Event::Reports(vec![report.await])).await) });
    }

    /// Whatever still runs in a released grant is killed, and its GPUs stay taken until it has
    /// gone.
    fn release(&mut self, id: GrantId) {
        if self
            .grants
            .get(&id)
            .is_some_and(|grant| !grant.open.is_empty())
        {
            self.pass_on(
                id,
                Order::Stop {
                    signal: Signal::SIGKILL as i32,
                    grace: Some(0),
                    only: None,
                },
            );
        }
        self.grants
            .entry(id)
            .and_modify(|grant| grant.released = true);
        self.close(id, &[]);
    }

    fn close(&mut self, id: GrantId, launches: &[u32]) {
        let Some(grant) = self.grants.get_mut(&id) else {
            return;
        };
        for launch in launches {
            grant.open.remove(launch);
        }
        if grant.released && grant.open.is_empty() {
            let slot = grant.slot;
            self.grants.remove(&id);
            self.retire(slot);
        }
    }

    /// Keeps a supervisor that has no grant for the next one, or lets it go.
    fn retire(&mut self, id: SlotId) {
        let is_kept = !self.spoilt.remove(&id) && self.idle.len() < MAX_IDLE_SLOTS;
        if let Some(slot) = self
            .slots
            .get(&id)
            .filter(|slot| is_kept && slot.is_reusable())
        {
            slot.send(Command::Release);
            self.idle.push(id);
        } else {
            // One that lives removes its own cgroup as it exits.
            if self.slots.remove(&id).is_none() {
                let bound = Replay::read(&self.agent.folder.journal(id)).ok().flatten();
                let _ = bound
                    .map_or_else(
                        || self.agent.cgroups.base().child(id),
                        |replay| replay.binding.cgroup,
                    )
                    .remove();
            }
            self.agent.folder.remove_slot(id);
        }
    }
}
