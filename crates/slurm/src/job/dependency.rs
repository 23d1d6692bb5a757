//! Turns `--dependency` into a gate.

use weir_protocol::{Condition, Gate, Milestone};

use crate::values::ids;

/// Returns `None` if the text is malformed. An id may yet turn out to be that of a task of an
/// array.
pub fn parse(text: &str) -> Option<Gate> {
    let mut gate = Gate {
        any: text.contains('?'),
        ..Gate::default()
    };
    let separator = if gate.any { '?' } else { ',' };
    for part in text.split(separator).filter(|part| !part.is_empty()) {
        if part.eq_ignore_ascii_case("singleton") && !gate.any {
            gate.alone = true;
            continue;
        }
        let (kind, jobs) = part.split_once(':').unwrap_or(("afterany", part));
        let has = match kind.to_ascii_lowercase().as_str() {
            "after" => Milestone::Started,
            "afterany" => Milestone::Ended,
            "afterok" => Milestone::Succeeded,
            "afternotok" => Milestone::NotSucceeded,
            "aftercorr" => Milestone::SucceededTaskForTask,
            _ => return None,
        };
        for id in jobs.split(':') {
            let id = ids::parse(id)?;
            let names_several_tasks = id.tasks.as_ref().is_some_and(|tasks| tasks.count() != 1);
            if id.step.is_some() || names_several_tasks {
                return None;
            }
            gate.conditions.push(Condition {
                job: id.job,
                task: id.tasks.map(|tasks| tasks.index_at(0)),
                has,
            });
        }
    }
    Some(gate)
}
