//! A grant's life with an outside job manager: granted, perhaps recalled, and released.

use std::collections::BTreeSet;

use weir_protocol::agent::{GrantId, Launch};
use weir_protocol::grants::{self, Recall, RecallAnswer, ReleaseCause, Released, Return};
use weir_protocol::units::duration_from_seconds;
use weir_protocol::{Action, Code, Error, JobId};

use super::{Outside, Timer};
use crate::broker::{Broker, Event, Grant};
use crate::clock::seconds;
use crate::store::{GrantRow, Notes, Part};

/// A grant's journal on the node grows until the grant is returned.
const MAX_LAUNCHES_IN_A_GRANT: Launch = 65_536;

pub fn notes(row: &GrantRow) -> &Notes {
    row.notes
        .as_deref()
        .expect("an outside job manager's grant has notes")
}

/// It says the same of another job's grant as of none, so nothing is learnt of other jobs.
pub fn own_grant(job: JobId, id: GrantId, broker: &Broker) -> Result<&Grant, Error> {
    broker
        .find_grant(id)
        .filter(|grant| grant.row.part.job == job)
        .ok_or_else(|| {
            let hint = "use one from a `granted` event that has not been released since";
            Error::new(
                Code::NoGrant,
                format!("job {job} does not hold grant {id}"),
                hint,
            )
        })
}

impl Outside {
    pub(super) fn hear(&mut self, part: Part, id: GrantId, event: Event, broker: &mut Broker) {
        self.grants_to_review.insert(id);
        match event {
            Event::Granted => {
                let (request, now) = (self.request_of(part), broker.now);
                request.wanted -= 1;
                let limit = request
                    .row
                    .request
                    .time_limit
                    .and_then(|limit| duration_from_seconds(limit).ok());
                broker.notes_mut(id).ends_at = limit.map(|limit| now + limit);
                self.enter_grant(id, &broker.grant(id).row);
                self.job(part.job)
                    .progress
                    .started_at
                    .get_or_insert_with(weir_protocol::units::now);
                self.tell(
                    part.job,
                    grants::Event::Granted(self.view_grant(id, broker)),
                );
            }
            Event::Recalled => {
                broker.notes_mut(id).recall_by = Some(broker.now + self.config.grace);
                self.recalls
                    .entry((part.job, part.number, false))
                    .or_default()
                    .push(id);
            }
            Event::Evicted(_) => {
                broker.notes_mut(id).recall_by = Some(broker.now + self.config.grace);
                self.recalls
                    .entry((part.job, part.number, true))
                    .or_default()
                    .push(id);
                self.doom(id, ReleaseCause::Evicted, broker);
                self.stop_all_in(id, Action::Cancel, broker);
            }
            Event::Exited { task, node, exit } => {
                self.exited(part.job, id, task, node, exit, broker)
            }
            Event::Unstarted(tasks) => tasks
                .into_iter()
                .for_each(|task| self.unstarted(part.job, id, task, broker)),
            Event::Reconnected => self.repeat_stops(id, broker),
        }
    }

    /// Also for a grant from before a restart.
    pub fn enter_grant(&mut self, id: GrantId, row: &GrantRow) {
        let request = self.request_of(row.part);
        request.held += 1;
        request.counted += u64::from(!notes(row).uncounted);
        let job = self.job(row.part.job);
        job.grants.insert(id);
        job.tasks
            .extend(row.tasks.iter().map(|(_, task)| (task.position, id)));
        self.grants_to_review.insert(id);
    }

    pub(super) fn tell_recalls(&mut self, broker: &Broker) {
        while let Some(((job, number, forced), grants)) = self.recalls.pop_first() {
            let request = self.request_of(Part { job, number }).row.name.clone();
            let deadline = seconds(
                notes(&broker.grant(grants[0]).row)
                    .recall_by
                    .expect("it is recalled"),
            );
            self.tell(
                job,
                grants::Event::Recalled(Recall {
                    request,
                    grants,
                    deadline,
                    forced,
                }),
            );
        }
    }

    /// The grant takes no new task, and goes as soon as it is empty.
    pub(super) fn doom(&mut self, id: GrantId, cause: ReleaseCause, broker: &mut Broker) {
        broker.notes_mut(id).fate.get_or_insert(cause);
        broker.set_leaving(id, true);
        self.grants_to_review.insert(id);
    }

    /// Lowers the request's count with the grant, so that no other comes in its place.
    fn give_up(&mut self, id: GrantId, broker: &mut Broker) {
        let part = broker.grant(id).row.part;
        broker.notes_mut(id).uncounted = true;
        let request = self.request_of(part);
        let count =
            request.row.request.count - u64::from(request.row.request.count >= request.counted);
        request.counted -= 1;
        self.set_count(part, count);
    }

    /// A grant that has gone already is passed over, as Weir may have taken it back a moment ago.
    pub fn give_back(
        &mut self,
        job: JobId,
        returned: &Return,
        broker: &mut Broker,
    ) -> Result<(), Error> {
        let is_gone = |&id: &GrantId| broker.has_issued(id) && broker.find_grant(id).is_none();
        let held: Vec<_> = returned
            .grants
            .iter()
            .copied()
            .filter(|id| !is_gone(id))
            .collect();
        held.iter()
            .try_for_each(|&id| own_grant(job, id, broker).map(drop))?;
        for id in held {
            if !returned.again && !broker.grant(id).recalled {
                self.give_up(id, broker);
            }
            self.doom(id, ReleaseCause::Returned, broker);
        }
        Ok(())
    }

    pub fn answer_recall(
        &mut self,
        job: JobId,
        answer: &RecallAnswer,
        broker: &mut Broker,
    ) -> Result<(), Error> {
        let RecallAnswer { keep, give_up } = answer;
        let by_request = |ids: &[GrantId]| {
            let numbered = ids
                .iter()
                .map(|&id| Ok((own_grant(job, id, broker)?.row.part.number, id)));
            numbered.collect::<Result<BTreeSet<_>, Error>>()
        };
        let (kept, given) = (by_request(keep)?, by_request(give_up)?);
        let is_distinct = kept.union(&given).count() == keep.len() + give_up.len();
        if !is_distinct
            || !kept
                .iter()
                .map(|pair| pair.0)
                .eq(given.iter().map(|pair| pair.0))
        {
            let hint = "for each grant to keep, give up one other of the same request";
            return Err(Error::invalid(
                "the grants to keep and to give up do not pair off",
                hint,
            ));
        }
        let may_keep = |id: &GrantId| {
            let notes = notes(&broker.grant(*id).row);
            notes.recall_by.is_some_and(|at| broker.now < at)
                && notes.fate.is_none()
                && !self.jobs[&job].progress.held
        };
        if let Some(id) = keep.iter().find(|id| !may_keep(id)) {
            let hint = "name one that was gently recalled and not returned, before its deadline";
            return Err(Error::new(
                Code::Conflict,
                format!("grant {id} cannot be kept"),
                hint,
            ));
        } else if let Some(id) = give_up.iter().find(|&&id| broker.grant(id).recalled) {
            let message = format!("grant {id} is already on its way back");
            return Err(Error::new(Code::Recalled, message, "give up another"));
        }
        for (&(number, kept), &(_, given)) in kept.iter().zip(&given) {
            broker.set_leaving(kept, false);
            broker.take_back(given);
            broker.notes_mut(given).recall_by = broker.notes_mut(kept).recall_by.take();
            self.recalls
                .entry((job, number, false))
                .or_default()
                .push(given);
            self.grants_to_review.extend([kept, given]);
        }
        // Another answer in this batch may trade them back.
        self.tell_recalls(broker);
        Ok(())
    }

    /// Releases a grant whose time has come, or sets the alarm for when it may have.
    pub(super) fn review_grant(&mut self, id: GrantId, broker: &mut Broker) {
        let (Grant { row, recalled, .. }, now) = (broker.grant(id), broker.now);
        let (
            &Notes {
                ends_at,
                recall_by,
                fate,
                ..
            },
            part,
        ) = (notes(row), row.part);
        if !row.tasks.is_empty() {
            self.job(part.job).busy.insert(id);
            self.alarms
                .set(Timer::Grant(id), ends_at.filter(|&at| at > now));
            if ends_at.is_some_and(|at| at <= now) {
                broker
                    .notes_mut(id)
                    .fate
                    .get_or_insert(ReleaseCause::TimeLimit);
                broker.set_leaving(id, true);
                self.stop_all_in(id, Action::Cancel, broker);
            }
            return;
        }
        self.job(part.job).busy.remove(&id);
        let idle_at = (!recalled).then(|| row.since.max(self.restored_at) + self.config.idle_after);
        let fate = fate.or(self.jobs[&part.job]
            .progress
            .dialogue
            .is_orphaned
            .then_some(ReleaseCause::Recalled));
        let ends = [
            (ends_at, ReleaseCause::TimeLimit),
            (recall_by, ReleaseCause::Recalled),
            (idle_at, ReleaseCause::Idle),
        ];
        let next = ends
            .into_iter()
            .filter_map(|(at, cause)| Some((at?, cause)))
            .min_by_key(|&(at, _)| at);
        match fate.or(next.filter(|&(at, _)| at <= now).map(|(_, cause)| cause)) {
            Some(cause) => self.release(id, cause, broker),
            None if row.launches >= MAX_LAUNCHES_IN_A_GRANT && !recalled => broker.recall(id),
            None => self.alarms.set(Timer::Grant(id), next.map(|(at, _)| at)),
        }
    }

    fn release(&mut self, id: GrantId, cause: ReleaseCause, broker: &mut Broker) {
        if cause == ReleaseCause::Idle {
            self.give_up(id, broker);
            // Whoever leaves one idle has no use for more, and may well have died.
            let part = broker.grant(id).row.part;
            let request = self.request_of(part);
            let count = request.row.request.count.min(request.counted);
            self.set_count(part, count);
        }
        let row = &broker.grant(id).row;
        let (part, was_counted) = (row.part, !notes(row).uncounted);
        let request = self.request_of(part);
        request.held -= 1;
        request.counted -= u64::from(was_counted);
        self.job(part.job).grants.remove(&id);
        self.alarms.set(Timer::Grant(id), None);
        broker.give_back(id);
        self.tell(
            part.job,
            grants::Event::Released(Released { grant: id, cause }),
        );
    }
}
