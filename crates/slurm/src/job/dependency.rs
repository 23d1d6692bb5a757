//! `--dependency`.

use weir_protocol::{Condition, Gate, Milestone};

use crate::values::ids;

/// `None` if it is malformed. An id may yet turn out to be that of a task of an array.
pub fn parse(text: &str) -> Option<Gate> {
    let mut gate = Gate {
        any: text.contains('?'),
        ..Gate::default()
    };
    for part in text
        .split(if gate.any { '?' } else { ',' })
        .filter(|part| !part.is_empty())
    {
        let (kind, jobs) = part.split_once(':').unwrap_or(("afterany", part));
        let has = match kind.to_ascii_lowercase().as_str() {
            _ if part.eq_ignore_ascii_case("singleton") && !gate.any => {
                gate.alone = true;
                continue;
            }
            "after" => Milestone::Started,
            "afterany" => Milestone::Ended,
            "afterok" => Milestone::Succeeded,
            "afternotok" => Milestone::NotSucceeded,
            "aftercorr" => Milestone::SucceededTaskForTask,
            _ => return None,
        };
        for id in jobs.split(':') {
            let id = ids::parse(id).filter(|id| {
                id.step.is_none() && id.tasks.as_ref().is_none_or(|tasks| tasks.count() == 1)
            })?;
            gate.conditions.push(Condition {
                job: id.job,
                task: id.tasks.map(|tasks| tasks.index_at(0)),
                has,
            });
        }
    }
    Some(gate)
}
