//! The jobs that pods make up.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use weir_config::Config;
use weir_protocol::agent::Outcome;
use weir_protocol::text::shorten;
use weir_protocol::units::Micros;
use weir_protocol::{Error, JobId, Output, Reason, ReasonCode, Run, State};
use weir_records::{
    Attempt, Environment, GrantRecord, JobKind, JobSpec, Payload, Progress, RequestKey,
};

use super::gangs::Membership;
use super::{Needs, Phase, Pod, PodDriver, SITE_LABEL, Uid};
use crate::engine::Engine;
use crate::jobs::{Driver, Job};

/// A pod's name may have 253 characters, and this leaves room for the mark of a cut.
const LONGEST_NAME: usize = 250;

/// When the gates of a job's pods are lifted.
#[derive(Clone, Copy, PartialEq)]
pub enum Lift {
    WhenGranted,
    /// When every part of its gang has been granted. It `completes_it` if some of the gang's pods
    /// are through already.
    WithGang {
        completes_it: bool,
    },
}

pub struct PodJob {
    pub(super) group: String,
    pub(super) needs: Needs,
    /// Pods that have ended stay here, so that the others keep their positions.
    pub(super) members: Vec<Uid>,
    pub(super) lift: Lift,
    /// How many of them run on nodes.
    pub bound: u32,
    /// The last attempt at each position. There is a second if a node goes and comes back.
    pub(super) attempts: BTreeMap<u32, u32>,
}

impl Job {
    pub(super) fn pods(&self) -> &PodJob {
        match &self.driver {
            Driver::Pods(pods) => pods,
            _ => panic!("the job is not made of pods"),
        }
    }

    pub(super) fn pods_mut(&mut self) -> &mut PodJob {
        match &mut self.driver {
            Driver::Pods(pods) => pods,
            _ => panic!("the job is not made of pods"),
        }
    }

    pub(super) fn agrees_with(&self, config: &Config) -> bool {
        let pods = self.pods();
        let preemptible = pods
            .needs
            .preemptible
            .unwrap_or(config.is_preemptible(&pods.group));
        group_of(&self.user, config) == pods.group && preemptible == self.preemptible
    }
}

/// A namespace does not get into a group with members just by having its name.
pub fn group_of(namespace: &str, config: &Config) -> String {
    let group = config.group_of(namespace);
    match config.is_member(&group, namespace, |_| false) {
        true => group,
        false => format!("{namespace} (namespace)"),
    }
}

/// The attempt that runs in a grant, if one does, as ending in this way.
pub fn attempt_in(
    grant: &GrantRecord,
    (state, outcome): (State, Outcome),
    started: Micros,
    ended: Micros,
) -> Option<Attempt> {
    let &(_, task) = grant.tasks.front()?;
    Some(Attempt {
        task,
        node: grant.node,
        started,
        ended: ended.max(started),
        state,
        outcome,
        output: None,
        usage: Default::default(),
    })
}

/// The job of `size` pods that are like this one.
fn spec_of(pod: &Pod, size: usize, name: &str, config: &Config) -> JobSpec {
    let group = group_of(&pod.namespace, config);
    let mut run = Run {
        output: Output::None,
        ..Run::default()
    };
    run.set_time_limit(pod.needs.time_limit);
    let mut spec = JobSpec {
        user: pod.namespace.clone(),
        name: shorten(name, LONGEST_NAME).into(),
        run,
        resources: pod.needs.resources.clone(),
        priority: pod.needs.priority,
        preemptible: pod
            .needs
            .preemptible
            .unwrap_or(config.is_preemptible(&group)),
        submitted_at: pod.created,
        group,
        ..JobSpec::default()
    };
    if size > 1 {
        spec.kind = JobKind::Gang { has_leader: false };
        spec.array = format!("0-{}", size - 1).parse().ok();
    }
    spec
}

impl PodDriver {
    /// Gives a pod a job if it is ready for one. `formed` has the gangs that have just been
    /// reviewed.
    pub(super) fn find_job(&mut self, uid: &Uid, formed: &mut FxHashSet<Uid>, engine: &mut Engine) {
        let Some(tracked) = self.pods.get(uid) else {
            return;
        };
        let membership = self.membership(tracked);
        if let Membership::Gang(key) = membership {
            let key = key.clone();
            if formed.insert(key.clone()) {
                self.form_gang(&key, engine);
            }
            return;
        }
        let is_behind_other_gate = tracked.pod.phase == Phase::Gated { alone: false };
        let must_wait =
            tracked.is_gated() && (membership == Membership::Unknown || is_behind_other_gate);
        match tracked.job {
            Some(id) if tracked.is_gated() && engine.jobs[id].pods().lift != Lift::WhenGranted => {
                self.dissolve(id, "its pods are no longer a gang", engine);
            }
            None if !must_wait => {
                let name = tracked.pod.name.clone();
                self.open(vec![uid.clone()], &name, Lift::WhenGranted, engine);
            }
            _ => {}
        }
    }

    /// Makes a job of pods that are alike.
    pub(super) fn open(&mut self, members: Vec<Uid>, name: &str, lift: Lift, engine: &mut Engine) {
        let first = &self.pods[&members[0]];
        let pod = &first.pod;
        if !pod
            .needs
            .resources
            .0
            .keys()
            .all(|name| self.offered.contains(name))
        {
            return self.await_nodes.extend(members);
        }
        let id = match create_job(pod, members.clone(), name, lift, engine) {
            Ok(id) => id,
            Err(error) => {
                return tracing::error!(namespace = pod.namespace, pod = pod.name, %error, "a pod cannot be queued");
            }
        };
        if first.is_gated() && pod.needs.is_daemon {
            self.gated_daemons.insert(id);
        } else if first.is_gated() {
            self.gated.entry(pod.needs.likeness).or_default().insert(id);
        }
        for (position, uid) in (0..).zip(&members) {
            let tracked = self.tracked_mut(uid);
            tracked.job = Some(id);
            tracked.position = position;
            self.review_later(uid);
        }
        self.update_demand(id, engine);
    }

    /// Takes a job off the lists of those that are gated, and says whether it was on one.
    pub(super) fn ungate(&mut self, id: JobId, engine: &Engine) -> bool {
        if self.gated_daemons.remove(&id) {
            return true;
        }
        let likeness = engine.jobs[id].pods().needs.likeness;
        let Some(jobs) = self.gated.get_mut(&likeness) else {
            return false;
        };
        let was_gated = jobs.remove(&id);
        if jobs.is_empty() {
            self.gated.remove(&likeness);
        }
        was_gated
    }

    /// Returns the grant of a pod that goes on in another job, or on another node.
    pub(super) fn take_grant_from(&mut self, uid: &Uid, engine: &mut Engine) {
        self.release(uid, (State::Cancelled, Outcome::Requeued), None, engine);
    }

    /// Returns a pod's grant, and records the time that it ran, up to `at` if that is known.
    pub(super) fn release(
        &mut self,
        uid: &Uid,
        end: (State, Outcome),
        at: Option<Micros>,
        engine: &mut Engine,
    ) {
        self.deadlines.cancel(uid);
        let tracked = self.tracked_mut(uid);
        let Some(grant) = tracked.grant.take() else {
            return;
        };
        let now = engine.broker.now;
        let record = &engine.broker.grant(grant).record;
        let ended = at.unwrap_or(now.wall).min(now.wall);
        if let Some(attempt) = attempt_in(record, end, now.on_the_wall(record.since), ended) {
            tracked.counted_until = attempt.ended;
            engine.jobs[record.request.job].pods_mut().bound -= 1;
            engine.record_attempt(grant, attempt);
        }
        self.pods_of_grants.remove(&grant);
        engine.broker.end_foreign_task(grant);
        engine.return_grant(grant);
    }

    /// A pod has ended, or with no outcome has been deleted.
    pub(super) fn finish(
        &mut self,
        uid: &Uid,
        outcome: Option<Outcome>,
        at: Option<Micros>,
        engine: &mut Engine,
    ) {
        self.clear_stuck(uid, engine);
        let Some(id) = self.pods.get(uid).and_then(|tracked| tracked.job) else {
            return;
        };
        let was_job_gated = self.ungate(id, engine);
        let tracked = &self.pods[uid];
        if was_job_gated || tracked.is_gated() {
            return self.dissolve(id, "its pod was deleted", engine);
        }
        let is_evicted = tracked
            .grant
            .is_some_and(|grant| engine.broker.grant(grant).is_evicted());
        let (state, outcome) = match outcome {
            _ if is_evicted => (State::Cancelled, Outcome::Evicted),
            Some(Outcome::Exited(0)) => (State::Succeeded, Outcome::Exited(0)),
            Some(outcome) => (State::Failed, outcome),
            None => (State::Cancelled, Outcome::Deleted),
        };
        self.release(uid, (state, outcome.clone()), at, engine);
        self.tracked_mut(uid).job = None;
        engine.jobs[id].count_outcome(state, &outcome);
        engine.jobs.mark_changed(id);
        if engine.jobs[id].unfinished_tasks() == 0 {
            self.end(id, engine);
        }
    }

    /// Ends a job whose pods may go on in another.
    pub(super) fn dissolve(&mut self, id: JobId, cause: &str, engine: &mut Engine) {
        for uid in engine.jobs[id].pods().members.clone() {
            if self
                .pods
                .get(&uid)
                .is_some_and(|tracked| tracked.job == Some(id))
            {
                self.clear_stuck(&uid, engine);
                self.take_grant_from(&uid, engine);
                self.tracked_mut(&uid).job = None;
                self.review_later(&uid);
            }
        }
        let job = &mut engine.jobs[id];
        job.progress.cancelled += job.unfinished_tasks();
        job.progress.reason = Some(Reason::new(ReasonCode::Cancelled, cause));
        self.end(id, engine);
    }

    fn end(&mut self, id: JobId, engine: &mut Engine) {
        self.ungate(id, engine);
        let progress = &engine.jobs[id].progress;
        let state = match (progress.failed, progress.cancelled) {
            (0, 0) => State::Succeeded,
            (0, _) => State::Cancelled,
            _ => State::Failed,
        };
        engine.end_job(id, state);
    }
}

/// A pod exists whatever Weir says, so its job is taken even if no node could hold it today.
fn create_job(
    pod: &Pod,
    members: Vec<Uid>,
    name: &str,
    lift: Lift,
    engine: &mut Engine,
) -> Result<JobId, Error> {
    let spec = spec_of(pod, members.len(), name, engine.config());
    let new_groups = engine.check_group(&spec.group, true)?;
    let mut ask = engine.broker.ask_of(&spec);
    ask.labels
        .insert(format!("{SITE_LABEL}{}", pod.needs.site), String::new());
    engine
        .broker
        .open(RequestKey::sole(engine.counters.next_job), ask, true)?;
    engine.make_groups(&spec, new_groups);

    let pods = PodJob {
        group: spec.group.clone(),
        needs: pod.needs.clone(),
        members,
        lift,
        bound: 0,
        attempts: BTreeMap::new(),
    };
    let job = Job {
        driver: Driver::Pods(pods.into()),
        ..Job::new(&spec, Progress::default())
    };
    let payload = Payload {
        environment: Environment::new(Vec::new()),
        lines: None,
    };
    Ok(engine.create_job(job, spec, payload.into()))
}
