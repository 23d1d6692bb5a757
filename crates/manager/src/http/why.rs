//! Puts the scheduler's explanation of a wait into sentences (R7).

use axum::extract::{Path, State};
use axum::{Extension, Json};
use weir_config::words;
use weir_core::{Explanation, Reclaim, Wait, parent_name};
use weir_engine::queries::{Diagnose, Diagnosis, RoomSought};
use weir_protocol::text::count;
use weir_protocol::units::{show_amount, show_micros, show_resource};
use weir_protocol::{Group, Holder, JobId, ReasonCode, Resources, Why};

use super::access::Who;
use super::extract::Checked;
use super::{Answer, App};
use weir_records::JobSpec;

/// How many holders, and how many groups beside each of the job's own, are listed.
const LISTED: usize = 8;

/// Explain why a job waits
#[utoipa::path(
    get, path = "/v1/jobs/{id}/why", operation_id = "why", tag = "jobs",
    params(("id" = u64, Path, minimum = 1)),
    responses((status = OK, description = "Done", body = Why)),
)]
pub async fn explain(
    State(manager): App,
    Extension(caller): Who,
    Checked(Path(id)): Checked<Path<JobId>>,
) -> Answer<Why> {
    let (_, spec, progress) = manager.readers.job(id).await?;
    let Diagnosis {
        reason,
        room_sought,
    } = manager.engine.execute(Diagnose(id)).await?;
    let mut why = Why {
        id,
        state: progress.state,
        reason: reason.or(caller.censor(&spec, progress.reason)),
        ..Why::default()
    };
    if caller.may_read(&spec) {
        super::jobs::add_last_refusal(&manager, id, &mut why.reason).await?;
    }
    // The quotas are beside the point for a job that keeps off the nodes which have room.
    let avoids_nodes = why
        .reason
        .as_ref()
        .is_some_and(|reason| reason.code == ReasonCode::OtherNode);
    match room_sought.filter(|_| !avoids_nodes) {
        Some(room) => Explainer(room).fill_in(&mut why, &spec),
        None => why.advice.extend(
            why.reason
                .as_ref()
                .and_then(|reason| own_remedy(reason.code, id)),
        ),
    }
    // It names options of `weir submit`.
    why.advice.retain(|_| !manager.has_pods);
    Ok(Json(why))
}

fn own_remedy(code: ReasonCode, id: JobId) -> Option<String> {
    match code {
        ReasonCode::Held => Some(format!("let it go on with `weir release {id}`")),
        ReasonCode::HeldByAdmin => Some("ask an administrator to release it".into()),
        ReasonCode::StorageLimit => {
            Some("`weir purge` jobs that have ended, or ask an administrator for more room".into())
        }
        ReasonCode::OtherNode => Some(format!(
            "if the fault is the job's own, `weir cancel {id}`; otherwise see `weir nodes`, and tell an administrator"
        )),
        ReasonCode::DependencyNever => Some(format!("cancel it with `weir cancel {id}`")),
        ReasonCode::Dependency => Some("ask `weir why` about the job that it runs after".into()),
        ReasonCode::AtOnce => Some("submit it with a higher --at-once".into()),
        _ => None,
    }
}

/// Words the wait of a job that the scheduler has yet to find room for.
struct Explainer(RoomSought);

impl Explainer {
    fn fill_in(self, why: &mut Why, spec: &JobSpec) {
        let tasks = if spec.kind.is_gang() {
            spec.task_count().into()
        } else {
            1
        };
        let need = Resources(
            self.0
                .each
                .0
                .iter()
                .map(|(name, each)| (name.clone(), each.saturating_mul(tasks)))
                .collect(),
        );
        why.details.push(format!(
            "it needs {need}{}",
            if spec.kind.is_gang() {
                format!(" at once, as {}", count(tasks, "task"))
            } else {
                String::new()
            }
        ));
        let mut lineage: Vec<_> =
            std::iter::successors(Some(spec.group.as_str()), |name| parent_name(name)).collect();
        lineage.reverse();
        for group in lineage.iter().filter_map(|name| self.group(name)) {
            let is_rival = |other: &&Group| {
                parent_name(&other.name) == parent_name(&group.name)
                    && other.name != group.name
                    && need.0.keys().any(|resource| other.demand.get(resource) > 0)
            };
            let mut rivals: Vec<_> = self.0.groups.iter().filter(is_rival).collect();
            why.details.extend(
                need.in_order()
                    .into_iter()
                    .map(|(resource, _)| self.arithmetic(group, &rivals, resource)),
            );
            rivals.sort_by_key(|rival| {
                std::cmp::Reverse(
                    need.in_order()
                        .iter()
                        .rev()
                        .map(|(r, _)| rival.held.get(r))
                        .collect::<Vec<_>>(),
                )
            });
            why.groups.extend(
                [group]
                    .into_iter()
                    .chain(rivals.into_iter().take(LISTED))
                    .cloned(),
            );
        }
        why.groups
            .sort_by(|a, b| a.name.split('/').cmp(b.name.split('/')));
        why.details.extend(
            self.order()
                .into_iter()
                .chain(self.reclaim())
                .chain(self.ageing()),
        );
        why.advice = self.advice(spec);

        let now = self.0.now;
        let Explanation {
            wait,
            holders,
            room_at,
            ..
        } = self.0.explanation;
        *(if matches!(wait, Wait::Reserved { .. }) {
            &mut why.starts_by
        } else {
            &mut why.room_by
        }) = room_at.map(|at| now.wall_seconds(at));
        (why.capacity, why.holder_count) = (self.0.capacity, holders.len() as u64);
        why.holders
            .extend(holders.into_iter().take(LISTED).map(|holder| Holder {
                job: holder.request,
                group: holder.group,
                user: holder.user,
                tasks: holder.grants,
                holds: Resources(holder.resources),
                ends_by: holder.ends.map(|at| now.wall_seconds(at)),
                protected: holder.protected,
                stopping: holder.stopping,
            }));
    }

    fn group(&self, name: &str) -> Option<&Group> {
        self.0.groups.iter().find(|group| group.name == name)
    }

    /// Which term of R1 sets the group's quota.
    fn arithmetic(&self, group: &Group, rivals: &[&Group], resource: &str) -> String {
        let whole = parent_name(&group.name)
            .and_then(|name| self.group(name))
            .map_or(&self.0.capacity, |parent| &parent.quota);
        let (quota, demand) = (group.quota.get(resource), group.demand.get(resource));
        let cause = if quota == demand {
            "all that it demands".into()
        } else if group.max.0.get(resource) == Some(&quota) {
            "its max".into()
        } else if group.unmet_min.iter().any(|name| name == resource) {
            "less than its min, as the guarantees exceed the capacity".into()
        } else if quota == group.min.get(resource) && (quota > 0 || group.weight == 0.0) {
            "its min".into()
        } else {
            let others = rivals
                .iter()
                .filter(|rival| rival.demand.get(resource) > 0)
                .count();
            format!(
                "its share at weight {} beside {}",
                group.weight,
                count(others as u64, "other group")
            )
        };
        let [quota, held] =
            [quota, group.held.get(resource)].map(|amount| show_amount(resource, amount));
        format!(
            "of {}, `{}` has a quota of {quota} ({cause}) and holds {held}",
            show_resource(resource, whole.get(resource)),
            group.name
        )
    }

    fn order(&self) -> Option<String> {
        let Explanation {
            groups_ahead,
            own_ahead,
            ..
        } = &self.0.explanation;
        let mut ahead: Vec<_> = groups_ahead
            .iter()
            .take(LISTED)
            .map(|name| format!("group `{name}`"))
            .collect();
        ahead.extend(
            groups_ahead
                .len()
                .checked_sub(LISTED)
                .filter(|&more| more > 0)
                .map(|more| count(more as u64, "more group")),
        );
        ahead.extend((*own_ahead > 0).then(|| format!("{} of your own", count(*own_ahead, "job"))));
        (!ahead.is_empty()).then(|| format!("ahead of it: {}", ahead.join(", ")))
    }

    fn reclaim(&self) -> Option<String> {
        let holders = &self.0.explanation.holders;
        let protected: Vec<_> = holders
            .iter()
            .filter(|holder| holder.protected)
            .take(LISTED)
            .map(|h| h.request.to_string())
            .collect();
        let named = format!(
            "job{} {}",
            if protected.len() == 1 { "" } else { "s" },
            protected.join(", ")
        );
        Some(match self.0.explanation.reclaim {
            Reclaim::BesideThePoint => return None,
            Reclaim::AboveQuota => {
                "it cannot reclaim room, as starting would take its group above its quota".into()
            }
            _ if holders.iter().all(|holder| holder.protected) => {
                "it cannot reclaim room, as nothing in its way may be stopped".into()
            }
            Reclaim::NotBefore(at) => {
                format!(
                    "it may reclaim room in {}",
                    show_micros(at.saturating_sub(self.0.now.steady))
                )
            }
            Reclaim::NoVictims if protected.is_empty() => {
                "it cannot reclaim room, as too little is held above quota".into()
            }
            Reclaim::NoVictims => {
                format!("it cannot reclaim enough room, as {named} may not be stopped")
            }
        })
    }

    fn ageing(&self) -> Option<String> {
        Some(match self.0.explanation.overdue_at?.checked_sub(self.0.now.steady) {
            Some(span) => format!(
                "if smaller jobs keep passing it, it is overdue in {}, and room can then be reserved for it",
                show_micros(span)
            ),
            None if self.0.explanation.lapses > 0 => {
                "its reservation lapsed, as tasks in its way kept running; it reserves again where they have ended".into()
            }
            None => "it is overdue, so if smaller jobs pass it, it is in line for a reservation".into(),
        })
    }

    fn advice(&self, spec: &JobSpec) -> Vec<String> {
        let mut advice = Vec::new();
        match &self.0.explanation.wait {
            Wait::Impossible(refusal) => {
                advice.push(words::refusal(refusal).hint.replace(", or add --park to queue it anyway", ""))
            }
            Wait::NodesDown => advice.push("see `weir nodes`".into()),
            Wait::AtMax { group, .. } | Wait::AtTaskLimit { group, .. } => {
                advice.push(format!(
                    "cancel other work of `{group}`, or ask an administrator to raise its limit"
                ));
            }
            Wait::AtTinyTaskLimit => advice.push(
                "ask for --cpus 0.1 or more, or ask an administrator to raise `max_tasks_on_a_node`".into(),
            ),
            Wait::Guaranteed { .. } => {
                advice.push(format!(
                    "submit it with --preemptible or a --time within {}, and it may borrow that",
                    show_micros(self.0.policy.loan)
                ));
            }
            Wait::ReservedFor(_) if self.0.explanation.backfill_within.is_some() || !spec.preemptible => {
                let within = self.0.explanation
                    .backfill_within
                    .map(|span| format!("a --time within {}", show_micros(span)));
                let ways: Vec<_> =
                    within.into_iter().chain((!spec.preemptible).then(|| "--preemptible".into())).collect();
                advice
                    .push(format!("submit it with {}, and it may use the reserved room", ways.join(" or ")));
            }
            Wait::Reserved { .. } => advice.push("ask for less, if it can do with less".into()),
            Wait::NoRoom { .. } | Wait::ReservedFor(_) => {
                advice.push("ask for less, if it can do with less".into());
                advice.extend(
                    spec.run.time_limit
                        .is_none()
                        .then(|| "give it a --time, so that it can fill gaps before large jobs".into()),
                );
            }
            Wait::Managers => {
                advice.push("ask for less for the job manager itself, such as --cpus 0.1".into())
            }
            Wait::Reclaiming | Wait::Next => {}
        }
        advice.extend(
            (self.0.explanation.own_ahead > 0)
                .then(|| "a higher --priority would put it before your other jobs".into()),
        );
        advice
    }
}
