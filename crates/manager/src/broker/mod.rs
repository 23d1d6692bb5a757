//! The broker stands between job managers, the scheduler and the agents. A job manager needs four verbs:
//! request, launch and give back, and it hears of grants and exits as events.

mod avoidance;
mod foreign;
mod guests;
mod nodes;
mod reports;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use nix::sys::signal::Signal;
use rustc_hash::{FxHashMap, FxHashSet};
use weir_config::words;
use weir_core::{
    Ask, Effect, Effects, Explanation, GroupStatus, Input, NodeId, PastUse, RequestId, Rules,
    SECOND, SavedWait, Scheduler, UserQuota, Wait,
};
use weir_protocol::agent::{Exit, GrantId, Order, Program, TaskSpec, Terms, ToAgent};
use weir_protocol::units::Micros;
use weir_protocol::{Action, Error, JobId, Reason, Resources};

pub use self::nodes::Joined;
use self::nodes::Node;
use crate::links::Links;
use crate::store::{GrantRow, Guest, Notes, Part, Record, Size, Span, TaskId, WaitRow};
use crate::tokens::Signer;

/// What a job manager hears.
#[derive(Debug)]
pub enum Event {
    Granted,
    /// The grant's room has been reclaimed for this request. Its task is to be stopped, and the grant given back.
    Evicted(Part),
    /// It takes no new task. Only an outside job manager is told.
    Recalled,
    Exited {
        task: TaskId,
        node: NodeId,
        exit: Exit,
    },
    /// These were launched but never started, and never will in this grant.
    Unstarted(Vec<TaskId>),
    /// The grant's node is back, and may have missed orders.
    Reconnected,
}

impl Event {
    /// Those that have left the grant.
    pub fn tasks(&self) -> &[TaskId] {
        match self {
            Self::Exited { task, .. } => std::slice::from_ref(task),
            Self::Unstarted(tasks) => tasks,
            _ => &[],
        }
    }
}

#[derive(Debug)]
pub struct Grant {
    pub row: GrantRow,
    /// It takes no new task, and is to be given back once empty.
    pub recalled: bool,
    /// Its supervisor has been sent the program.
    has_program: bool,
    /// What its tasks are charged for.
    pub size: Size,
    /// The grants that lie inside it. It cannot be given back before they are.
    pub guests: Vec<GrantId>,
}

/// The job managers that the broker answers to.
#[derive(Clone, Copy)]
pub enum Audience {
    BuiltIn,
    Outside,
}

pub fn stop_order(
    action: Action,
    grace: Micros,
    only: Option<weir_protocol::agent::Launch>,
) -> Order {
    let (signal, grace) = match action {
        Action::Interrupt => (Signal::SIGINT, None),
        Action::Kill => (Signal::SIGKILL, Some(0)),
        _ => (Signal::SIGTERM, Some(grace)),
    };
    Order::Stop {
        signal: signal as i32,
        grace,
        only,
    }
}

pub struct Broker {
    pub now: Micros,
    /// The cluster is going down, so nothing more is granted.
    pub closing: bool,
    pub links: Arc<Links>,
    signer: Signer,
    core: Scheduler,
    effects: Effects,
    /// The scheduler has heard something since its last tick.
    must_tick: bool,
    use_stored_at: Micros,
    nodes: Vec<Node>,
    node_ids: FxHashMap<String, NodeId>,
    terms: Terms,
    max_tasks_on_a_node: u32,
    /// When silent nodes' tasks that may run again are sure to be dead.
    fences: BTreeSet<(Micros, NodeId)>,
    /// The users for whom some node is, or will likely be, reserved.
    owners: FxHashSet<String>,
    pub new_owners: Vec<String>,
    /// The grants whose tasks manage jobs, and those in which such a task has just ended.
    managers: FxHashSet<GrantId>,
    pub ended_managers: Vec<GrantId>,
    grants: FxHashMap<GrantId, Grant>,
    events: [VecDeque<(Part, GrantId, Event)>; 2],
    changed_grants: FxHashSet<GrantId>,
    records: Vec<Record>,
    outbox: BTreeMap<NodeId, Vec<ToAgent>>,
}

impl Broker {
    pub fn new(rules: &Rules, first_grant: GrantId, signer: Signer, links: Arc<Links>) -> Self {
        let own_user = Some(nix::unistd::geteuid())
            .filter(|uid| !uid.is_root())
            .map(weir_client::users::name_of);
        Self {
            now: crate::clock::now(),
            terms: Terms::default(),
            max_tasks_on_a_node: u32::MAX,
            fences: BTreeSet::new(),
            owners: own_user.into_iter().collect(),
            new_owners: Vec::new(),
            managers: FxHashSet::default(),
            ended_managers: Vec::new(),
            closing: false,
            links,
            signer,
            core: Scheduler::new(rules, first_grant),
            effects: Effects::default(),
            must_tick: false,
            use_stored_at: 0,
            nodes: Vec::new(),
            node_ids: FxHashMap::default(),
            grants: FxHashMap::default(),
            events: Default::default(),
            changed_grants: FxHashSet::default(),
            records: Vec::new(),
            outbox: BTreeMap::new(),
        }
    }

    fn try_step(&mut self, input: Input) -> Result<(), Error> {
        self.must_tick |= !matches!(input, Input::Renew(_));
        self.core
            .step(self.now, input, &mut self.effects)
            .map_err(|refusal| words::refusal(&refusal))?;
        for effect in std::mem::take(&mut self.effects.list) {
            match effect {
                Effect::Granted {
                    grant,
                    request,
                    node,
                    safe_until,
                } => self.enter_grant(grant, request.into(), node, safe_until, None),
                Effect::Evicted {
                    grant, claimant, ..
                } => self.evict(grant, claimant.into()),
                Effect::Recalled { grant, .. } => self.recall(grant),
            }
        }
        Ok(())
    }

    fn step(&mut self, input: Input) {
        self.try_step(input).expect("this input cannot be refused");
    }

    pub fn configure(&mut self, rules: Rules) {
        self.step(Input::Configure(rules));
    }

    pub fn add_group(&mut self, name: &str) {
        self.step(Input::Group(name.into()));
    }

    pub fn wake_at(&self) -> Option<Micros> {
        self.next_tick()
            .into_iter()
            .chain(self.fences.first().map(|&(at, _)| at))
            .min()
    }

    fn next_tick(&self) -> Option<Micros> {
        if self.must_tick {
            Some(0)
        } else {
            self.effects.wake_at
        }
        .filter(|_| !self.closing)
    }

    /// Says whether one was due.
    pub fn tick(&mut self) -> bool {
        let is_due = self.next_tick().is_some_and(|at| at <= self.now);
        if is_due {
            self.step(Input::Tick);
            self.must_tick = false;
        }
        is_due
    }

    /// Opens a request, for no grants yet.
    pub fn open(&mut self, part: Part, ask: Ask, park: bool) -> Result<(), Error> {
        let park = park || self.would_fit_withheld_gpus(&ask);
        let ask = Ask {
            owner: self.owners.get(&ask.user).cloned(),
            ..ask
        };
        self.try_step(Input::Open {
            request: part.into(),
            ask,
            park,
        })
    }

    /// Says that the task in a grant waits for the request. Without `force`, a deadlock is refused.
    pub fn manage(&mut self, part: Part, from: GrantId, force: bool) -> Result<(), Error> {
        self.managers
            .extend(self.grants.contains_key(&from).then_some(from));
        self.try_step(Input::Manage {
            request: part.into(),
            from,
            force,
        })
    }

    /// Sets how many grants a request wants beyond those that it has.
    pub fn request(&mut self, part: Part, count: u64) {
        self.step(Input::Want {
            request: part.into(),
            count,
        });
    }

    pub fn close(&mut self, part: Part) {
        self.step(Input::Close(part.into()));
    }

    pub fn next_event(&mut self, audience: Audience) -> Option<(Part, GrantId, Event)> {
        self.events[audience as usize].pop_front()
    }

    pub fn has_events(&self, audience: Audience) -> bool {
        !self.events[audience as usize].is_empty()
    }

    /// A job's tasks that have left their grants, but whose job manager has yet to hear of it.
    pub fn unheard_tasks(&self, job: JobId) -> impl Iterator<Item = TaskId> {
        let events = self
            .events
            .iter()
            .flatten()
            .filter(move |(part, ..)| part.job == job);
        events.flat_map(|(.., event)| event.tasks()).copied()
    }

    fn tell(&mut self, grant: GrantId, event: Event) {
        let part = self.grants[&grant].row.part;
        let audience = if part.is_outside() {
            Audience::Outside
        } else {
            Audience::BuiltIn
        };
        self.events[audience as usize].push_back((part, grant, event));
    }

    pub fn grant(&self, id: GrantId) -> &Grant {
        &self.grants[&id]
    }

    pub fn find_grant(&self, id: GrantId) -> Option<&Grant> {
        self.grants.get(&id)
    }

    pub fn has_issued(&self, id: GrantId) -> bool {
        (1..self.core.next_grant()).contains(&id)
    }

    /// The job and the grant of a task's token, if that is ours and the grant still held.
    pub fn task_with(&self, token: &str) -> Option<(JobId, GrantId)> {
        let id = self.signer.grant_in(token)?;
        Some((self.grants.get(&id)?.row.part.job, id))
    }

    /// What is written here is stored with the grant.
    pub fn notes_mut(&mut self, id: GrantId) -> &mut Notes {
        self.changed_grants.insert(id);
        self.grants
            .get_mut(&id)
            .expect("the job manager holds the grant")
            .row
            .notes
            .get_or_insert_default()
    }

    pub fn grant_count(&self) -> usize {
        self.grants.len()
    }

    /// Asks to give grants more tasks. Those that may take none are recalled, and never may again.
    pub fn renew(&mut self, mut grants: Vec<GrantId>) {
        grants.retain(|id| !self.grants[id].recalled);
        if !grants.is_empty() {
            self.step(Input::Renew(grants));
        }
    }

    /// Runs tasks in a grant, one after another. It gives each its launch number.
    pub fn launch(&mut self, id: GrantId, program: &Arc<Program>, tasks: Vec<(TaskId, TaskSpec)>) {
        let grant = self
            .grants
            .get_mut(&id)
            .expect("the job manager holds the grant");
        let program = (!std::mem::replace(&mut grant.has_program, true)).then(|| program.clone());
        let row = &mut grant.row;
        if row.tasks.is_empty() {
            row.since = self.now;
        }
        let specs = tasks.into_iter().map(|(task, spec)| {
            row.launches += 1;
            row.tasks.push_back((row.launches, task));
            row.fenced.extend(spec.fenced.then_some(row.launches));
            TaskSpec {
                launch: row.launches,
                ..spec
            }
        });
        let tasks = specs.collect();
        let first_open = row.tasks.front().map_or(0, |&(launch, _)| launch);
        self.changed_grants.insert(id);
        self.order(
            id,
            Order::Launch {
                program,
                tasks,
                first_open,
            },
        );
    }

    pub fn order(&mut self, grant: GrantId, order: Order) {
        self.post(
            self.grants[&grant].row.node,
            ToAgent::Order { grant, order },
        );
    }

    /// Returns a grant that has no tasks, and tells its agent to release it.
    pub fn give_back(&mut self, id: GrantId) {
        let grant = self
            .grants
            .remove(&id)
            .expect("the job manager holds the grant");
        assert!(grant.row.tasks.is_empty(), "grant {id} still has tasks");
        self.nodes[grant.row.node as usize].grants.remove(&id);
        self.changed_grants.insert(id);
        match &grant.row.guest {
            Some(guest) => self
                .held_mut(guest.host)
                .guests
                .retain(|&other| other != id),
            None => self.step(Input::Return(id)),
        }
        self.post(grant.row.node, ToAgent::Release { grant: id });
    }

    fn enter_grant(
        &mut self,
        id: GrantId,
        part: Part,
        node: NodeId,
        safe_until: Micros,
        guest: Option<Box<Guest>>,
    ) {
        self.insert_grant(
            id,
            GrantRow {
                safe_until,
                guest,
                ..self.new_row(part, node)
            },
            false,
        );
        self.changed_grants.insert(id);
        self.send_grant(id);
        self.tell(id, Event::Granted);
    }

    fn new_row(&self, part: Part, node: NodeId) -> GrantRow {
        let (tasks, safe_until, evicted, launches, fenced, notes, guest, steps) =
            Default::default();
        GrantRow {
            part,
            node,
            since: self.now,
            tasks,
            safe_until,
            evicted,
            launches,
            fenced,
            notes,
            guest,
            steps,
        }
    }

    fn send_grant(&mut self, id: GrantId) {
        let row = &self.grants[&id].row;
        let (resources, host) = (
            self.resources_of(row),
            row.guest.as_ref().map(|guest| guest.host),
        );
        // The scheduler does not know a step's job, whose user is its host's.
        let booked = host.map_or(row.part, |host| self.grants[&host].row.part);
        let user = Some(self.core.user_of(booked.into()).into());
        self.post(
            row.node,
            ToAgent::Grant {
                grant: id,
                resources,
                token: self.signer.token(id),
                host,
                user,
            },
        );
    }

    fn resources_of(&self, row: &GrantRow) -> Resources {
        row.guest.as_ref().map_or_else(
            || Resources(self.core.resources(row.part.into())),
            |guest| guest.resources.clone(),
        )
    }

    fn held_mut(&mut self, id: GrantId) -> &mut Grant {
        self.grants.get_mut(&id).expect("the grant is held")
    }

    /// Whether a stored grant's node is known, and any grant that it lies inside.
    pub fn has_place_for(&self, row: &GrantRow) -> bool {
        (row.node as usize) < self.nodes.len()
            && row
                .guest
                .iter()
                .all(|guest| self.grants.contains_key(&guest.host))
    }

    /// The built-in job manager loses nothing by asking again, so its grants go when their tasks end.
    pub fn restore_grant(&mut self, id: GrantId, row: GrantRow) {
        let GrantRow {
            part,
            node,
            since,
            safe_until,
            evicted,
            ..
        } = row;
        if row.guest.is_none() {
            self.step(Input::Adopt {
                grant: id,
                request: part.into(),
                node,
                since,
                safe_until,
                evicted,
            });
        }
        let is_leaving = row
            .notes
            .as_ref()
            .map(|notes| notes.recall_by.is_some() || notes.fate.is_some());
        self.insert_grant(id, row, false);
        self.set_leaving(id, is_leaving.unwrap_or(true));
    }

    pub fn restore_use(&mut self, past: PastUse) {
        self.step(Input::PastUse(past));
    }

    /// It must come after the requests and the grants.
    pub fn restore_waits(&mut self, saved: Vec<(RequestId, SavedWait)>) {
        self.step(Input::RestoreWaits(saved));
    }

    fn evict(&mut self, id: GrantId, claimant: Part) {
        let grant = self
            .grants
            .get_mut(&id)
            .expect("the scheduler evicts only what is held");
        (grant.row.evicted, grant.recalled) = (true, true);
        self.changed_grants.insert(id);
        self.tell(id, Event::Evicted(claimant));
    }

    fn insert_grant(&mut self, id: GrantId, row: GrantRow, recalled: bool) {
        self.nodes[row.node as usize].grants.insert(id);
        row.guest
            .iter()
            .for_each(|guest| self.held_mut(guest.host).guests.push(id));
        // The scheduler does not know a guest, and so must never be asked to renew one.
        let recalled = recalled || row.guest.is_some();
        let size = if row.guest.is_none() {
            self.resources_of(&row).size()
        } else {
            Size::default()
        };
        self.grants.insert(
            id,
            Grant {
                row,
                recalled,
                size,
                has_program: false,
                guests: Vec::new(),
            },
        );
    }

    /// Asks for a grant back, if that has not been done.
    pub fn recall(&mut self, id: GrantId) {
        if !self.grants[&id].recalled {
            self.take_back(id);
            if self.grants[&id].row.part.is_outside() {
                self.tell(id, Event::Recalled);
            }
        }
    }

    /// The running task finishes, and those sent ahead are handed back.
    pub fn take_back(&mut self, id: GrantId) {
        if self.grants[&id].row.tasks.len() > 1 {
            self.order(id, Order::TakeBack);
        }
        self.set_leaving(id, true);
    }

    /// Marks a grant as on its way back, so that no other is recalled in its place, or as staying after all.
    pub fn set_leaving(&mut self, id: GrantId, leaving: bool) {
        let grant = self.grants.get_mut(&id).expect("the grant is held");
        grant.recalled = leaving;
        if grant.row.part.is_outside() {
            self.step(Input::Leaving { grant: id, leaving });
        }
    }

    fn post(&mut self, node: NodeId, message: ToAgent) {
        self.outbox.entry(node).or_default().push(message);
    }

    /// Returns the id that the next grant will have.
    pub fn take_records(&mut self, records: &mut Vec<Record>, with_use: bool) -> GrantId {
        records.append(&mut self.records);
        let waits = self.core.take_changed_waits().into_iter();
        records.extend(
            waits.map(|(request, wait)| Record::Wait(request.into(), wait.map(WaitRow::from))),
        );
        if !records.is_empty() && (with_use || self.now >= self.use_stored_at + SECOND) {
            self.use_stored_at = self.now;
            records.extend(self.core.take_changed_use().into_iter().map(Record::Use));
        }
        records.extend(
            self.changed_grants
                .drain()
                .map(|id| match self.grants.get(&id) {
                    Some(grant) => Record::Grant(id, grant.row.clone()),
                    None => Record::GrantReturned(id),
                }),
        );
        self.core.next_grant()
    }

    /// Only after the records are on disk.
    pub fn send(&mut self) {
        while let Some((node, batch)) = self.outbox.pop_first() {
            self.links.send(node, batch);
        }
    }

    pub fn why(&mut self, part: Part) -> Reason {
        words::wait(&match self.core.why(part.into()) {
            Wait::ReservedFor(request) => Wait::ReservedFor(Part::from(request).job),
            wait => wait,
        })
    }

    /// With what each of the request's grants has. Its holders are named by their jobs.
    pub fn explain(&mut self, part: Part) -> (Explanation, Resources) {
        let mut explanation = self.core.explain(part.into());
        explanation
            .holders
            .iter_mut()
            .for_each(|holder| holder.request = Part::from(holder.request).job);
        (explanation, Resources(self.core.resources(part.into())))
    }

    pub fn groups(&mut self) -> Vec<GroupStatus> {
        self.core.groups()
    }

    pub fn user_quotas(&mut self) -> Vec<UserQuota> {
        self.core.user_quotas()
    }

    /// The tasks that run, as if they ended now.
    pub fn running(&self) -> Vec<Span> {
        let ended = crate::clock::on_the_wall(crate::clock::now());
        let ahead = ended as i64 - crate::clock::now() as i64;
        let span = |Grant { row, size, .. }: &Grant| {
            let (attempt, started) = (
                row.tasks.front()?.1.attempt,
                row.since.saturating_add_signed(ahead),
            );
            Some(Span {
                job: row.part.job,
                attempt,
                started,
                ended,
                size: *size,
                cpu_seconds: 0.0,
                peak_memory: 0,
            })
        };
        self.grants.values().filter_map(span).collect()
    }

    pub fn capacity(&self) -> Resources {
        Resources(self.core.capacity())
    }
}
