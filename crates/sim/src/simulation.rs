//! The event loop. Everything that happens at one instant is applied before anything is scheduled.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::Serialize;
use weir_config::words;
use weir_core::{
    Amounts, Ask, Effect, Effects, GrantId, Input, NodeId, Refusal, RequestId, Scheduler, Time,
};
use weir_protocol::Error;
use weir_protocol::units::{CPU, GPU, seconds};

use crate::baseline::Baseline;
use crate::idle::IdleRoom;
use crate::in_share::Unfinished;
use crate::summary::{Integral, percentile};
use crate::{Job, JobResult, Policy, Summary, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Start,
    Finish,
    /// The task has gone and its room is free. It will start over.
    Evict,
    Refuse,
}

#[derive(Clone, Debug, Serialize)]
pub struct Event<'a> {
    pub t: f64,
    pub event: EventKind,
    pub job: &'a str,
    pub task: u64,
    pub group: &'a str,
    pub node: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The job's place in the workload, which is also its request id.
    #[serde(skip)]
    pub id: usize,
}

/// A job that has arrived and not ended.
#[derive(Default)]
struct Active {
    /// The first task that has never started, and those that are to start over.
    next: u32,
    again: BTreeSet<u32>,
    running: u32,
    /// The waits of the tasks that have finished.
    waited: f64,
    longest_wait: Time,
    /// A gang that loses a task starts over as a whole, once the rest have gone.
    is_broken: bool,
    /// It was in share when it came, and has yet to start.
    is_owed_a_start: bool,
}

struct Running {
    job: usize,
    task: u32,
    node: NodeId,
    since: Time,
    ends: Time,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Finishes,
    Reclaimed,
    LosesNode,
}

pub struct Simulation<'a> {
    pub now: Time,
    /// Under a baseline it decides nothing, but still keeps the books, so that quotas can be compared.
    pub scheduler: Scheduler,
    workload: &'a Workload,
    policy: Policy,
    baseline: Option<Baseline<'a>>,
    effects: Effects,
    arrived: usize,
    node_changes: BTreeSet<(Time, NodeId, bool)>,
    up_since: Vec<Option<Time>>,
    active: FxHashMap<usize, Active>,
    running: FxHashMap<GrantId, Running>,
    endings: BTreeSet<(Time, GrantId)>,
    events: Vec<Event<'a>>,
    results: Vec<JobResult>,
    refused: BTreeMap<String, u64>,
    evictions: u64,
    used: Integral,
    offered: Integral,
    /// What all the nodes offer together.
    capacity: Amounts,
    unfinished: Unfinished<'a>,
    in_share_waits: Vec<f64>,
    idle: IdleRoom<'a>,
}

impl<'a> Simulation<'a> {
    pub fn new(workload: &'a Workload, policy: Policy) -> Result<Self, Error> {
        let (
            effects,
            node_changes,
            active,
            running,
            endings,
            events,
            results,
            refused,
            used,
            offered,
        ) = Default::default();
        let mut simulation = Self {
            now: 0,
            scheduler: Scheduler::new(&workload.config.rules, 0),
            baseline: (policy != Policy::Weir)
                .then(|| Baseline::new(&workload.nodes, policy == Policy::Easy)),
            up_since: vec![None; workload.nodes.len()],
            arrived: 0,
            evictions: 0,
            capacity: workload.capacity(),
            unfinished: Unfinished::default(),
            in_share_waits: Vec::new(),
            idle: IdleRoom::new(&workload.nodes),
            workload,
            policy,
            effects,
            node_changes,
            active,
            running,
            endings,
            events,
            results,
            refused,
            used,
            offered,
        };
        for (id, node) in (0..).zip(&workload.nodes) {
            let joins_later = node
                .up_at
                .is_some_and(|up| node.down_at.is_none_or(|down| up < down));
            simulation
                .set_node(id, !joins_later)
                .map_err(|refusal| words::refusal(&refusal))?;
            let changes = [(node.down_at, false), (node.up_at, true)];
            simulation.node_changes.extend(
                changes
                    .into_iter()
                    .filter_map(|(at, up)| Some((at?, id, up))),
            );
        }
        Ok(simulation)
    }

    /// When something next happens, unless the run is over.
    pub fn next_instant(&self) -> Option<Time> {
        let arrival = self.workload.jobs.get(self.arrived).map(|job| job.at);
        let (ending, node) = (
            self.endings.first().map(|e| e.0),
            self.node_changes.first().map(|change| change.0),
        );
        let next = [arrival, ending, node, self.effects.wake_at]
            .into_iter()
            .flatten()
            .min();
        next.filter(|&at| {
            (arrival.is_some() || !self.active.is_empty())
                && self.workload.until.is_none_or(|until| at <= until)
        })
    }

    /// Plays the next instant and returns its events, unless the run is over. An instant may come twice.
    pub fn advance(&mut self) -> Option<&[Event<'a>]> {
        let next = self.next_instant()?;
        self.measure_idle_room(next);
        self.now = next;
        self.events.clear();
        while let Some(&(_, node, up)) = self
            .node_changes
            .first()
            .filter(|change| change.0 <= self.now)
        {
            self.node_changes.pop_first();
            self.set_node(node, up)
                .expect("the node was taken as it is");
        }
        while let Some(&(_, grant)) = self.endings.first().filter(|ending| ending.0 <= self.now) {
            self.end(grant);
        }
        while self
            .workload
            .jobs
            .get(self.arrived)
            .is_some_and(|job| job.at <= self.now)
        {
            self.arrive(self.arrived);
            self.arrived += 1;
        }
        self.decide();
        Some(&self.events)
    }

    /// The time in which jobs arrive, or all of the run if they arrive at once. Afterwards the cluster only empties.
    fn busy_period(&self) -> (Time, Time) {
        let first = self.first_arrival();
        let last = self
            .workload
            .jobs
            .last()
            .map(|job| job.at)
            .filter(|&last| last > first);
        (first, self.workload.until.or(last).unwrap_or(Time::MAX))
    }

    fn measure_idle_room(&mut self, until: Time) {
        if self.now < until && until <= self.busy_period().1 {
            self.idle.measure(until - self.now);
        }
    }

    /// How many jobs have ended or been refused.
    pub fn jobs_done(&self) -> usize {
        self.arrived - self.active.len()
    }

    fn step(&mut self, input: Input) {
        self.scheduler
            .step(self.now, input, &mut self.effects)
            .expect("only `Open` and `Node` can be refused");
    }

    fn first_arrival(&self) -> Time {
        self.workload.jobs.first().map_or(0, |job| job.at)
    }

    fn count_offered(&mut self, node: usize) {
        if let Some(since) = self.up_since[node].take() {
            self.offered.add(
                &self.workload.nodes[node].resources,
                self.now.saturating_sub(since.max(self.first_arrival())),
            );
        }
    }

    fn set_node(&mut self, id: NodeId, up: bool) -> Result<(), Refusal> {
        let node = &self.workload.nodes[id as usize];
        let input = Input::Node {
            id,
            capacity: node.resources.clone(),
            labels: node.labels.clone(),
            up,
        };
        self.scheduler.step(self.now, input, &mut self.effects)?;
        self.count_offered(id as usize);
        self.up_since[id as usize] = up.then_some(self.now);
        let lost: BTreeSet<_> = self
            .running
            .values()
            .filter(|task| task.node == id && task.ends > self.now)
            .map(|task| task.job)
            .collect();
        let is_lost = |task: &Running| {
            task.node == id || (lost.contains(&task.job) && self.is_gang(task.job))
        };
        let mut grants: Vec<_> = self
            .running
            .iter()
            .filter(|(_, task)| is_lost(task))
            .map(|(&grant, _)| grant)
            .collect();
        grants.sort_unstable();
        for grant in grants {
            self.cut_short(grant, self.now, Fate::LosesNode);
            self.end(grant);
        }
        self.baseline
            .iter_mut()
            .for_each(|baseline| baseline.set_node(id, up));
        self.idle.set_node(id, up);
        Ok(())
    }

    fn is_gang(&self, job: usize) -> bool {
        self.workload.jobs[job].profile.ask.gang.is_some()
    }

    fn arrive(&mut self, id: usize) {
        let job = &self.workload.jobs[id];
        let open = Input::Open {
            request: id as RequestId,
            ask: ask(job),
            park: job.profile.park,
        };
        match self.scheduler.step(self.now, open, &mut self.effects) {
            Ok(()) => {
                let is_owed_a_start =
                    self.unfinished
                        .add(&job.profile.ask, job.tasks, &self.capacity);
                self.active.insert(
                    id,
                    Active {
                        is_owed_a_start,
                        ..Active::default()
                    },
                );
                self.queue(id, job.tasks);
            }
            Err(refusal) => {
                let is_bound = matches!(
                    refusal,
                    Refusal::OverMax { .. } | Refusal::OverTaskLimit { .. }
                );
                let cause = if is_bound {
                    "larger than its group may have"
                } else {
                    "larger than the nodes"
                };
                *self.refused.entry(cause.into()).or_default() += 1;
                self.emit(
                    EventKind::Refuse,
                    id,
                    0,
                    None,
                    Some(words::refusal(&refusal).message),
                );
            }
        }
    }

    /// Tells the policy that `more` of a job's tasks have come to wait.
    fn queue(&mut self, id: usize, more: u32) {
        let (job, active) = (&self.workload.jobs[id], &self.active[&id]);
        let count = u64::from(job.tasks - active.next) + active.again.len() as u64;
        self.step(Input::Want {
            request: id as RequestId,
            count,
        });
        self.idle.shift_waiting(&job.profile.ask, more.into());
        if let Some(baseline) = self.baseline.as_mut().filter(|_| more > 0) {
            baseline.enqueue(id as RequestId, &ask(job), more.into());
        }
    }

    fn decide(&mut self) {
        if let Some(baseline) = &mut self.baseline {
            for (grant, request, node) in baseline.decide(self.now) {
                self.step(Input::Adopt {
                    grant,
                    request,
                    node,
                    since: self.now,
                    safe_until: 0,
                    evicted: false,
                });
                self.start(grant, request as usize, node);
                self.queue(request as usize, 0);
            }
            return;
        }
        self.step(Input::Tick);
        for effect in std::mem::take(&mut self.effects.list) {
            match effect {
                Effect::Granted {
                    grant,
                    request,
                    node,
                    ..
                } => self.start(grant, request as usize, node),
                Effect::Evicted { grant, request, .. } => {
                    let stops_in = self.workload.jobs[request as usize].profile.stops_in;
                    self.cut_short(
                        grant,
                        self.now
                            + self
                                .workload
                                .config
                                .grace
                                .min(stops_in.unwrap_or(Time::MAX)),
                        Fate::Reclaimed,
                    );
                }
                Effect::Recalled { .. } => unreachable!("the simulator renews no grant"),
            }
        }
    }

    fn start(&mut self, grant: GrantId, id: usize, node: NodeId) {
        let (job, active) = (
            &self.workload.jobs[id],
            self.active.get_mut(&id).expect("the job is waiting"),
        );
        let task = active.again.pop_first().unwrap_or_else(|| {
            active.next += 1;
            active.next - 1
        });
        active.running += 1;
        if std::mem::take(&mut active.is_owed_a_start) {
            self.in_share_waits.push(seconds(self.now - job.at));
        }
        self.idle.shift_waiting(&job.profile.ask, -1);
        self.idle.shift_free(node, &job.profile.ask, -1);
        let ends = self.now + job.runs.min(job.time_limit.unwrap_or(Time::MAX));
        self.running.insert(
            grant,
            Running {
                job: id,
                task,
                node,
                since: self.now,
                ends,
                fate: Fate::Finishes,
            },
        );
        self.endings.insert((ends, grant));
        self.emit(EventKind::Start, id, task, Some(node), None);
    }

    /// A task that would finish by then anyway still does.
    fn cut_short(&mut self, grant: GrantId, at: Time, fate: Fate) {
        let task = self.running.get_mut(&grant).expect("the task is running");
        if at < task.ends {
            self.endings.remove(&(task.ends, grant));
            self.endings.insert((at, grant));
            (task.ends, task.fate) = (at, fate);
        }
    }

    fn end(&mut self, grant: GrantId) {
        let Running {
            job: id,
            task,
            node,
            since,
            ends,
            fate,
        } = self.running.remove(&grant).expect("the task is running");
        self.endings.remove(&(ends, grant));
        self.step(Input::Return(grant));
        self.baseline
            .iter_mut()
            .for_each(|baseline| baseline.release(grant));
        let (job, is_gang) = (&self.workload.jobs[id], self.is_gang(id));
        self.used.add(&job.profile.ask.resources, ends - since);
        self.idle.shift_free(node, &job.profile.ask, 1);
        self.evictions += u64::from(fate == Fate::Reclaimed);
        let kind = if fate == Fate::Finishes {
            EventKind::Finish
        } else {
            EventKind::Evict
        };
        self.emit(
            kind,
            id,
            task,
            Some(node),
            (fate == Fate::LosesNode).then(|| "a node went down".into()),
        );

        let active = self.active.get_mut(&id).expect("the job is running");
        active.running -= 1;
        if fate == Fate::Finishes {
            active.count_wait(since - job.at, 1);
        } else if is_gang {
            active.is_broken = true;
        } else {
            active.again.insert(task);
            return self.queue(id, 1);
        }
        if active.running == 0 && active.is_broken {
            *active = Active::default();
            self.queue(id, job.tasks);
        } else if active.running == 0 && active.next == job.tasks && active.again.is_empty() {
            self.results.push(
                self.active
                    .remove(&id)
                    .expect("the job is active")
                    .result(id, job),
            );
            self.unfinished.remove(&job.profile.ask, job.tasks);
            self.step(Input::Close(id as RequestId));
        }
    }

    fn emit(
        &mut self,
        event: EventKind,
        id: usize,
        task: u32,
        node: Option<NodeId>,
        reason: Option<String>,
    ) {
        let (job, node) = (
            &self.workload.jobs[id],
            node.map(|node| self.workload.nodes[node as usize].name.as_str()),
        );
        let (t, task, group) = (
            seconds(self.now),
            job.first_task + u64::from(task),
            &job.profile.ask.group,
        );
        self.events.push(Event {
            t,
            event,
            job: &job.name,
            task,
            group,
            node,
            reason,
            id,
        });
    }

    /// Closes the books where the run has got to, or at `until` if work is left.
    pub fn finish(mut self) -> (Summary, Vec<JobResult>) {
        let (workload, unfinished) = (self.workload, self.active.len() as u64);
        let end = workload
            .until
            .filter(|_| self.jobs_done() < workload.jobs.len())
            .unwrap_or(self.now);
        self.measure_idle_room(end);
        self.now = end;
        (0..workload.nodes.len()).for_each(|node| self.count_offered(node));
        for task in self.running.values() {
            let job = &workload.jobs[task.job];
            self.used
                .add(&job.profile.ask.resources, self.now - task.since);
            self.active
                .get_mut(&task.job)
                .expect("the job is running")
                .count_wait(task.since - job.at, 1);
        }
        for (id, mut active) in self.active.drain() {
            let job = &workload.jobs[id];
            self.in_share_waits
                .extend(active.is_owed_a_start.then(|| seconds(self.now - job.at)));
            active.count_wait(
                self.now - job.at,
                job.tasks - active.next + active.again.len() as u32,
            );
            self.results.push(active.result(id, job));
        }
        self.results.sort_unstable_by_key(|result| result.job);

        let mut skipped_by_cause = workload.skipped.clone();
        self.refused.iter().for_each(|(cause, count)| {
            *skipped_by_cause.entry(cause.clone()).or_default() += count
        });
        let by_resource = self.used.fractions_of(&self.offered);
        let busiest = by_resource
            .iter()
            .max_by(|a, b| a.1.total_cmp(b.1))
            .map_or(CPU, |(name, _)| name);
        let main_resource = if by_resource.contains_key(CPU) {
            CPU
        } else {
            busiest
        };
        let scarce_resource = if by_resource.contains_key(GPU) {
            GPU
        } else {
            main_resource
        };
        let (from, until) = self.busy_period();
        let mut whole = Integral::default();
        whole.add(&self.capacity, until.min(self.now).saturating_sub(from));
        let mut idle: BTreeMap<_, _> = by_resource.keys().map(|name| (name.clone(), 0.0)).collect();
        idle.extend(self.idle.total.fractions_of(&whole));
        self.in_share_waits.sort_unstable_by(f64::total_cmp);
        let mean = |of: fn(&JobResult) -> f64| {
            self.results.iter().map(of).fold(0.0, |sum, x| sum + x)
                / self.results.len().max(1) as f64
        };
        let summary = Summary {
            policy: self.policy.to_string(),
            jobs: self.results.len() as u64,
            unfinished,
            skipped: skipped_by_cause.values().sum(),
            skipped_by_cause,
            cpu_seconds: self.used.cpu_seconds(),
            utilisation: by_resource.get(main_resource).copied().unwrap_or(0.0),
            idle_while_work_fits: idle.get(scarce_resource).copied().unwrap_or(0.0),
            idle_while_work_fits_by_resource: idle,
            utilisation_by_resource: by_resource,
            mean_wait: mean(|result| result.mean_wait),
            max_wait: self
                .results
                .iter()
                .map(|result| result.max_wait)
                .fold(0.0, f64::max),
            mean_slowdown: mean(|result| result.slowdown),
            in_share_jobs: self.in_share_waits.len() as u64,
            in_share_wait_p95: percentile(&self.in_share_waits, 95),
            in_share_wait_p99: percentile(&self.in_share_waits, 99),
            evictions: self.evictions,
            duration: seconds(self.now.saturating_sub(self.first_arrival())),
        };
        (summary, self.results)
    }
}

impl Active {
    fn count_wait(&mut self, wait: Time, tasks: u32) {
        self.waited += seconds(wait) * f64::from(tasks);
        self.longest_wait = self.longest_wait.max(if tasks > 0 { wait } else { 0 });
    }

    fn result(&self, id: usize, job: &Job) -> JobResult {
        let runs = job.runs.min(job.time_limit.unwrap_or(Time::MAX));
        JobResult::new(
            id,
            runs,
            self.waited / f64::from(job.tasks),
            self.longest_wait,
        )
    }
}

/// All that a policy may know of a job.
fn ask(job: &Job) -> Ask {
    Ask {
        time_limit: job.time_limit,
        submitted_at: job.at,
        ..job.profile.ask.clone()
    }
}
