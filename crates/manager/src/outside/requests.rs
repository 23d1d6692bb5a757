//! A job's requests. Each says how many grants of one shape the job wants to hold.

use weir_core::{Ask, Role};
use weir_protocol::grants::{self, Requested};
use weir_protocol::limits::MAX_REQUESTS_IN_A_JOB;
use weir_protocol::units::duration_from_seconds;
use weir_protocol::{Code, Error, JobId};

use super::Outside;
use crate::broker::Broker;
use crate::store::{Part, Record, RequestRow};

pub struct Request {
    pub row: RequestRow,
    /// How many grants it has, and how many of those have not been given up for good.
    pub held: u64,
    pub counted: u64,
    /// How many more the broker believes that it wants.
    pub wanted: u64,
}

impl Request {
    pub fn lacking(&self) -> u64 {
        self.row.request.count.saturating_sub(self.counted)
    }

    pub fn view(&self) -> Requested {
        Requested {
            name: self.row.name.clone(),
            request: self.row.request.clone(),
            held: self.held,
            waiting: self.lacking(),
        }
    }
}

impl Outside {
    /// Makes the request of this name, or changes it.
    pub fn request(
        &mut self,
        id: JobId,
        row: RequestRow,
        broker: &mut Broker,
    ) -> Result<Requested, Error> {
        let requests = &self.jobs[&id].requests;
        let shape = |row: &RequestRow| grants::Request {
            count: 0,
            park: false,
            ..row.request.clone()
        };
        let is_spent =
            |(_, request): &(&u16, &Request)| request.held == 0 && request.row.request.count == 0;
        let spent = requests
            .iter()
            .find(is_spent)
            .filter(|_| requests.len() >= MAX_REQUESTS_IN_A_JOB);
        let number = match requests.iter().find(|(_, old)| old.row.name == row.name) {
            Some((&number, old)) if shape(&old.row) == shape(&row) => {
                self.set_count(Part { job: id, number }, row.request.count);
                number
            }
            Some((_, old)) if old.held > 0 => {
                let message = format!("the request `{}` holds grants of another shape", row.name);
                let hint = "to change its count, repeat its other fields; for a new shape, use another name";
                return Err(Error::new(Code::Conflict, message, hint));
            }
            None if requests.len() >= MAX_REQUESTS_IN_A_JOB && spent.is_none() => {
                let message = format!("job {id} already has {MAX_REQUESTS_IN_A_JOB} requests");
                return Err(Error::new(
                    Code::TooLarge,
                    message,
                    "lower one to 0 and return its grants",
                ));
            }
            old => {
                let (old, number) = (
                    old.or(spent).map(|(&old, _)| old),
                    (1..).find(|number| !requests.contains_key(number)),
                );
                let part = Part {
                    job: id,
                    number: number.expect("there are few requests"),
                };
                self.open_request(part, row, broker)?;
                old.into_iter()
                    .for_each(|number| self.close_request(Part { job: id, number }, broker));
                part.number
            }
        };
        Ok(self.jobs[&id].requests[&number].view())
    }

    fn open_request(
        &mut self,
        part: Part,
        row: RequestRow,
        broker: &mut Broker,
    ) -> Result<(), Error> {
        row.request
            .nodes
            .iter()
            .chain(&row.request.preferred_nodes)
            .try_for_each(|name| broker.node_named(name).map(drop))?;
        broker.open(
            part,
            self.ask(part.job, &row.request, broker)?,
            row.request.park,
        )?;
        if let Some(manager) = self.jobs[&part.job].progress.dialogue.manager {
            broker
                .manage(part, manager, false)
                .inspect_err(|_| broker.close(part))?;
        }
        self.records.push(Record::Request(part, Some(row.clone())));
        self.job(part.job).requests.insert(
            part.number,
            Request {
                row,
                held: 0,
                counted: 0,
                wanted: 0,
            },
        );
        self.touch(part.job);
        Ok(())
    }

    pub fn has_request(&self, part: Part) -> bool {
        self.jobs
            .get(&part.job)
            .is_some_and(|job| job.requests.contains_key(&part.number))
    }

    pub fn restore_request(
        &mut self,
        id: JobId,
        number: u16,
        row: RequestRow,
        broker: &mut Broker,
    ) -> Result<(), Error> {
        broker.open(
            Part { job: id, number },
            self.ask(id, &row.request, broker)?,
            true,
        )?;
        self.job(id).requests.insert(
            number,
            Request {
                row,
                held: 0,
                counted: 0,
                wanted: 0,
            },
        );
        Ok(())
    }

    /// Tells the scheduler which task waits for requests that it has already taken.
    pub(super) fn bind_to_manager(&self, id: JobId, broker: &mut Broker) {
        let job = &self.jobs[&id];
        for (&number, manager) in job
            .requests
            .keys()
            .filter_map(|number| Some((number, job.progress.dialogue.manager?)))
        {
            broker
                .manage(Part { job: id, number }, manager, true)
                .expect("it is forced");
        }
    }

    fn ask(&self, id: JobId, request: &grants::Request, broker: &Broker) -> Result<Ask, Error> {
        let facts = &self.jobs[&id].facts;
        let nodes = |names: &[String]| {
            names
                .iter()
                .filter_map(|name| broker.node_ever_named(name))
                .collect()
        };
        Ok(Ask {
            group: facts.group.clone(),
            user: facts.user.clone(),
            resources: request.resources.0.clone(),
            labels: request.labels.clone(),
            nodes: nodes(&request.nodes),
            preferred: nodes(&request.preferred_nodes),
            owner: None,
            role: Role::Lasting,
            priority: facts.priority,
            gang: None,
            apart: false,
            time_limit: request.time_limit.map(duration_from_seconds).transpose()?,
            preemptible: facts.preemptible,
            submitted_at: facts.submitted_at,
        })
    }

    pub(super) fn request_of(&mut self, part: Part) -> &mut Request {
        self.job(part.job)
            .requests
            .get_mut(&part.number)
            .expect("the request is open")
    }

    pub(super) fn set_count(&mut self, part: Part, count: u64) {
        let row = &mut self.request_of(part).row;
        row.request.count = count;
        let record = Record::Request(part, Some(row.clone()));
        self.records.push(record);
        self.touch(part.job);
    }

    fn close_request(&mut self, part: Part, broker: &mut Broker) {
        self.job(part.job).requests.remove(&part.number);
        broker.close(part);
        self.records.push(Record::Request(part, None));
    }

    /// Tells the broker what the job now wants. A request for none stays, as it says what room to leave.
    pub(super) fn review_requests(&mut self, id: JobId, broker: &mut Broker) {
        let job = self.job(id);
        let is_ending = job.progress.dialogue.ending.is_some();
        let mut spent = Vec::new();
        for (&number, request) in &mut job.requests {
            let wanted = if is_ending || job.progress.held || job.progress.dialogue.is_orphaned {
                0
            } else {
                request.lacking()
            };
            if request.held == 0 && is_ending {
                spent.push(number);
            } else if std::mem::replace(&mut request.wanted, wanted) != wanted {
                broker.request(Part { job: id, number }, wanted);
            }
        }
        spent
            .into_iter()
            .for_each(|number| self.close_request(Part { job: id, number }, broker));
    }
}
