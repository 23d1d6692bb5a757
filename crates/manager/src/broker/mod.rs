//! The broker stands between job managers, the scheduler and the agents. A job manager needs four verbs:
//! request, launch and give back, and it hears of grants and exits as events.

mod nodes;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use weir_api::agent::{Exit, GrantId, Launch, Order, Program, TaskSpec, ToAgent};
use weir_api::units::{self, Micros};
use weir_api::{Error, JobId, Reason, Resources};
use weir_config::words;
use weir_core::{
    Ask, Effect, Effects, Explanation, GroupStatus, Input, NodeId, PastUse, Rules, SECOND, Scheduler,
};

use self::nodes::Node;
use crate::links::Links;
use crate::store::{GrantRow, Record, TaskId};

/// What a job manager hears.
#[derive(Debug)]
pub enum Event {
    Granted,
    /// The grant's room has been reclaimed. Its task is to be stopped, and the grant given back.
    Evicted,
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

#[derive(Debug)]
pub struct Grant {
    pub row: GrantRow,
    /// It takes no new task, and is to be given back once empty.
    pub recalled: bool,
    pub launches: Launch,
}

pub struct Broker {
    pub now: Micros,
    /// The cluster is going down, so nothing more is granted.
    pub closing: bool,
    pub links: Arc<Links>,
    core: Scheduler,
    effects: Effects,
    /// The scheduler has heard something since its last tick.
    must_tick: bool,
    use_stored_at: Micros,
    nodes: Vec<Node>,
    node_ids: FxHashMap<String, NodeId>,
    grants: FxHashMap<GrantId, Grant>,
    events: VecDeque<(JobId, GrantId, Event)>,
    changed_grants: FxHashSet<GrantId>,
    records: Vec<Record>,
    outbox: BTreeMap<NodeId, Vec<ToAgent>>,
}

impl Broker {
    pub fn new(rules: &Rules, first_grant: GrantId, links: Arc<Links>) -> Self {
        Self {
            now: units::now(),
            closing: false,
            links,
            core: Scheduler::new(rules, first_grant),
            effects: Effects::default(),
            must_tick: false,
            use_stored_at: 0,
            nodes: Vec::new(),
            node_ids: FxHashMap::default(),
            grants: FxHashMap::default(),
            events: VecDeque::new(),
            changed_grants: FxHashSet::default(),
            records: Vec::new(),
            outbox: BTreeMap::new(),
        }
    }

    fn try_step(&mut self, input: Input) -> Result<(), Error> {
        self.must_tick |= !matches!(input, Input::Renew(_));
        self.core.step(self.now, input, &mut self.effects).map_err(|refusal| words::refusal(&refusal))?;
        for effect in std::mem::take(&mut self.effects.list) {
            match effect {
                Effect::Granted { grant, request, node, safe_until } => {
                    self.enter_grant(grant, request, node, safe_until)
                }
                Effect::Evicted { grant, .. } => self.evict(grant),
                Effect::Recalled { grant, .. } => self.recall(grant),
            }
        }
        Ok(())
    }

    fn step(&mut self, input: Input) {
        self.try_step(input).expect("only `Open` and `Node` can be refused");
    }

    pub fn configure(&mut self, rules: Rules) {
        self.step(Input::Configure(rules));
    }

    pub fn add_group(&mut self, name: &str) {
        self.step(Input::Group(name.into()));
    }

    pub fn wake_at(&self) -> Option<Micros> {
        if self.must_tick { Some(0) } else { self.effects.wake_at }.filter(|_| !self.closing)
    }

    pub fn tick(&mut self) {
        if self.wake_at().is_some_and(|at| at <= self.now) {
            self.step(Input::Tick);
            self.must_tick = false;
        }
    }

    /// Opens a job's request, for no grants yet.
    pub fn open(&mut self, job: JobId, ask: Ask, park: bool) -> Result<(), Error> {
        self.try_step(Input::Open { request: job, ask, park })
    }

    /// Sets how many grants the job wants beyond those that it has.
    pub fn request(&mut self, job: JobId, count: u64) {
        self.step(Input::Want { request: job, count });
    }

    pub fn close(&mut self, job: JobId) {
        self.step(Input::Close(job));
    }

    pub fn next_event(&mut self) -> Option<(JobId, GrantId, Event)> {
        self.events.pop_front()
    }

    pub fn grant(&self, id: GrantId) -> &Grant {
        &self.grants[&id]
    }

    pub fn grant_count(&self) -> usize {
        self.grants.len()
    }

    /// Whether the grant may take more tasks. Once it may not, it never may again.
    pub fn renew(&mut self, id: GrantId) -> bool {
        if !self.grants[&id].recalled {
            self.step(Input::Renew(id));
        }
        !self.grants[&id].recalled
    }

    /// Runs tasks in a grant, one after another. Each comes with its index and its line.
    pub fn launch(&mut self, id: GrantId, program: &Arc<Program>, tasks: Vec<(TaskId, u32, Option<String>)>) {
        let grant = self.grants.get_mut(&id).expect("the job manager holds the grant");
        let program = (grant.launches == 0).then(|| program.clone());
        if grant.row.tasks.is_empty() {
            grant.row.since = self.now;
        }
        let specs = tasks.into_iter().map(|(task, index, line)| {
            grant.launches += 1;
            grant.row.tasks.push_back((grant.launches, task));
            TaskSpec { launch: grant.launches, index, attempt: task.attempt, line }
        });
        let tasks = specs.collect();
        self.changed_grants.insert(id);
        self.order(id, Order::Launch { program, tasks });
    }

    pub fn order(&mut self, grant: GrantId, order: Order) {
        self.post(self.grants[&grant].row.node, ToAgent::Order { grant, order });
    }

    /// Returns a grant that has no tasks, and tells its agent to release it.
    pub fn give_back(&mut self, id: GrantId) {
        let grant = self.grants.remove(&id).expect("the job manager holds the grant");
        assert!(grant.row.tasks.is_empty(), "grant {id} still has tasks");
        self.nodes[grant.row.node as usize].grants.remove(&id);
        self.changed_grants.insert(id);
        self.step(Input::Return(id));
        self.post(grant.row.node, ToAgent::Release { grant: id });
    }

    fn enter_grant(&mut self, id: GrantId, job: JobId, node: NodeId, safe_until: Micros) {
        self.insert_grant(
            id,
            GrantRow { job, node, tasks: VecDeque::new(), since: self.now, safe_until, evicted: false },
            false,
        );
        self.changed_grants.insert(id);
        self.post(node, ToAgent::Grant { grant: id, resources: Resources(self.core.resources(job)) });
        self.events.push_back((job, id, Event::Granted));
    }

    pub fn restore_grant(&mut self, id: GrantId, row: GrantRow) {
        let GrantRow { job, node, since, safe_until, evicted, .. } = row;
        self.step(Input::Adopt { grant: id, request: job, node, since, safe_until, evicted });
        self.insert_grant(id, row, true);
    }

    pub fn restore_use(&mut self, past: PastUse) {
        self.step(Input::PastUse(past));
    }

    fn evict(&mut self, id: GrantId) {
        let grant = self.grants.get_mut(&id).expect("the scheduler evicts only what is held");
        (grant.row.evicted, grant.recalled) = (true, true);
        self.changed_grants.insert(id);
        self.events.push_back((grant.row.job, id, Event::Evicted));
    }

    fn insert_grant(&mut self, id: GrantId, row: GrantRow, recalled: bool) {
        self.nodes[row.node as usize].grants.insert(id);
        self.grants.insert(id, Grant { row, recalled, launches: 0 });
    }

    /// The running task finishes, and those sent ahead are taken back.
    pub fn recall(&mut self, id: GrantId) {
        let grant = self.grants.get_mut(&id).expect("the grant is held");
        if !std::mem::replace(&mut grant.recalled, true) && grant.row.tasks.len() > 1 {
            self.order(id, Order::TakeBack);
        }
    }

    fn post(&mut self, node: NodeId, message: ToAgent) {
        self.outbox.entry(node).or_default().push(message);
    }

    /// Returns the id that the next grant will have.
    pub fn take_records(&mut self, records: &mut Vec<Record>, with_use: bool) -> GrantId {
        records.append(&mut self.records);
        if !records.is_empty() && (with_use || self.now >= self.use_stored_at + SECOND) {
            self.use_stored_at = self.now;
            records.extend(self.core.take_changed_use().into_iter().map(Record::Use));
        }
        records.extend(self.changed_grants.drain().map(|id| match self.grants.get(&id) {
            Some(grant) => Record::Grant(id, grant.row.clone()),
            None => Record::GrantReturned(id),
        }));
        self.core.next_grant()
    }

    /// Only after the records are on disk.
    pub fn send(&mut self) {
        while let Some((node, batch)) = self.outbox.pop_first() {
            self.links.send(node, batch);
        }
    }

    pub fn why(&mut self, job: JobId) -> Reason {
        words::wait(&self.core.why(job))
    }

    pub fn explain(&mut self, job: JobId) -> Explanation {
        self.core.explain(job)
    }

    pub fn groups(&mut self) -> Vec<GroupStatus> {
        self.core.groups()
    }

    pub fn capacity(&self) -> Resources {
        Resources(self.core.capacity())
    }
}
