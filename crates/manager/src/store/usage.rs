//! Reports of usage, from the ledger, what is yet to be posted to it, and the tasks that still run.

use std::collections::BTreeMap;
use std::ops::Range;

use rusqlite::{Connection, OptionalExtension, Row};
use weir_core::{SECOND, parent_name};
use weir_protocol::JobId;
use weir_protocol::limits::MAX_PAGE;
use weir_protocol::units::{CPU, GPU, MEM, Micros, seconds};
use weir_protocol::usage::{By, JobLabel, ResourceSeconds, UsageQuery, UsageReport, UsageRow};

use super::ledger::{self, AccountId, Owners, Span, Sums};
use super::{Json, Reading, Totals, packed, readings};

/// What the engine knows and the store does not.
#[derive(Default)]
pub struct Recent {
    pub running: Vec<Span>,
    pub readings: Vec<Reading>,
}

/// The store and the engine, as of the same commit.
pub struct Books<'a> {
    pub db: &'a Connection,
    pub recent: Recent,
}

/// Only tasks that have ended say what they used.
#[derive(Clone, Copy, Default)]
struct Tally {
    ended: Sums,
    running: Sums,
    due: ResourceSeconds,
}

impl Tally {
    fn add(&mut self, other: &Self) {
        self.ended.add(&other.ended);
        self.running.add(&other.running);
        self.due.cpu += other.due.cpu;
        self.due.mem += other.due.mem;
        self.due.gpu += other.due.gpu;
    }

    fn is_empty(&self) -> bool {
        [self.ended, self.running] == [Sums::default(); 2] && self.due == ResourceSeconds::default()
    }

    fn row(mut self, name: String) -> UsageRow {
        let [cpu, mem, _, cpu_used, mem_used] = self.ended.areas;
        let part = |used: f64, asked: f64| (asked > 0.0).then(|| used.max(0.0) / asked);
        self.ended.add(&self.running);
        let Sums {
            areas,
            tasks,
            waits,
            waited,
            longest_wait,
        } = self.ended;
        UsageRow {
            name,
            job: None,
            seconds: resource_seconds([areas[0], areas[1], areas[2]]),
            due: Some(self.due),
            cpu_used: part(cpu_used, cpu),
            mem_used: part(mem_used, mem),
            tasks,
            mean_wait: part(waited, waits as f64),
            max_wait: (waits > 0).then(|| seconds(longest_wait)),
        }
    }
}

fn resource_seconds([cpu, mem, gpu]: [f64; 3]) -> ResourceSeconds {
    let whole = |thousandths: f64| (thousandths * 1e3).round().max(0.0) / 1e6;
    ResourceSeconds {
        cpu: whole(cpu),
        mem: mem.round().max(0.0),
        gpu: whole(gpu),
    }
}

fn lineage(group: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(group), |name| parent_name(name))
}

impl Books<'_> {
    /// Each group's demand, quota and held, added up until an instant.
    pub fn group_totals(&self, instant: Micros) -> rusqlite::Result<Totals<String, 3>> {
        let unstored: Vec<_> = self
            .recent
            .readings
            .iter()
            .map(|reading| (reading.at, &reading.groups))
            .collect();
        readings::at(self.db, "groups", &unstored, instant)
    }

    fn due(&self, period: &Range<Micros>) -> rusqlite::Result<Totals<(String, String), 1>> {
        let unstored: Vec<_> = self
            .recent
            .readings
            .iter()
            .map(|reading| (reading.at, &reading.users))
            .collect();
        let mut due = readings::at(self.db, "users", &unstored, period.end)?;
        readings::add(
            &mut due,
            &readings::at(self.db, "users", &unstored, period.start)?,
            -1.0,
        );
        Ok(due)
    }

    pub fn usage(&self, wanted: &UsageQuery, period: Range<u64>) -> rusqlite::Result<UsageReport> {
        let (db, until) = (self.db, period.end);
        let since = period.start.max(ledger::start(db)?).min(until);
        let period = since * SECOND..until * SECOND;
        let is_wanted = |(group, user): &(String, String)| {
            wanted.user.iter().all(|wanted| wanted == user)
                && wanted
                    .group
                    .iter()
                    .all(|wanted| lineage(group).any(|name| name == wanted))
        };
        let mut statement = db.prepare_cached("SELECT id, group_name, user FROM accounts")?;
        let mut names = statement
            .query_map([], |row| Ok((row.get(0)?, (row.get(1)?, row.get(2)?))))?
            .collect::<Result<BTreeMap<AccountId, _>, _>>()?;
        names.retain(|_, account| is_wanted(account));

        let (mut accounts, mut jobs) = (BTreeMap::<_, Tally>::new(), BTreeMap::<_, Tally>::new());
        for (id, ended) in ledger::sums(db, since..until)? {
            accounts.extend(names.get(&id).map(|account| {
                (
                    account.clone(),
                    Tally {
                        ended,
                        ..Tally::default()
                    },
                )
            }));
        }
        let (mut owners, mut job_accounts) = (Owners::default(), BTreeMap::new());
        for (spans, is_running) in [
            (&ledger::unposted(db)?, false),
            (&self.recent.running, true),
        ] {
            for span in spans
                .iter()
                .filter(|span| span.started < period.end && span.ended >= period.start)
            {
                let Some(owner) = owners
                    .of(db, span.job)?
                    .filter(|owner| is_wanted(&owner.account))
                else {
                    continue;
                };
                let tally = jobs.entry(owner.job).or_default();
                if is_running {
                    &mut tally.running
                } else {
                    &mut tally.ended
                }
                .add(&span.within(&period, owner));
                job_accounts
                    .entry(owner.job)
                    .or_insert_with(|| owner.account.clone());
            }
        }
        job_accounts
            .into_iter()
            .for_each(|(job, account)| accounts.entry(account).or_default().add(&jobs[&job]));
        for (account, due) in self
            .due(&period)?
            .into_iter()
            .filter(|(account, _)| is_wanted(account))
        {
            accounts.entry(account).or_default().due = resource_seconds(
                [CPU, MEM, GPU].map(|name| due.get(name).map_or(0.0, |[due]| *due)),
            );
        }

        let (mut total, mut rows) = (Tally::default(), BTreeMap::<Vec<&str>, Tally>::new());
        for ((group, user), tally) in accounts.iter().filter(|(_, tally)| !tally.is_empty()) {
            total.add(tally);
            let names: Vec<_> = match wanted.by {
                By::Group => lineage(group)
                    .filter(|name| name.len() >= wanted.group.as_ref().map_or(0, String::len))
                    .collect(),
                By::User => vec![user],
                By::Job => Vec::new(),
            };
            names.into_iter().for_each(|name| {
                rows.entry(name.split('/').collect())
                    .or_default()
                    .add(tally)
            });
        }
        let rows = rows
            .into_iter()
            .map(|(name, tally)| tally.row(name.join("/")))
            .collect();
        let mut report = UsageReport {
            since,
            until,
            rows,
            total: total.row("total".into()),
            next: None,
        };
        if wanted.by == By::Job {
            let only = (wanted.user.is_some() || wanted.group.is_some())
                .then(|| names.into_keys().collect());
            (report.rows, report.next) = self.jobs(wanted, only, jobs, &period)?;
        }
        Ok(report)
    }

    /// A page of the jobs that ran in a period. `unposted` has what the ledger lacks of them.
    fn jobs(
        &self,
        wanted: &UsageQuery,
        accounts: Option<Vec<AccountId>>,
        mut unposted: BTreeMap<JobId, Tally>,
        period: &Range<Micros>,
    ) -> rusqlite::Result<(Vec<UsageRow>, Option<JobId>)> {
        let (limit, before) = (
            wanted.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE),
            wanted.before.unwrap_or(u64::MAX).min(i64::MAX as u64),
        );
        let sql = "SELECT job FROM job_usage WHERE job < ? AND started < ? AND ended >= ?
                   AND (?4 IS NULL OR account IN (SELECT value FROM json_each(?4))) ORDER BY job DESC LIMIT ?";
        let mut statement = self.db.prepare_cached(sql)?;
        for job in statement.query_map(
            (
                before,
                period.end,
                period.start,
                accounts.map(Json),
                limit + 1,
            ),
            |row| row.get(0),
        )? {
            unposted.entry(job?).or_default();
        }
        let mut page = unposted.range(..before).rev();
        let rows = page
            .by_ref()
            .take(limit)
            .filter_map(|(&job, &tally)| self.job(job, tally, period).optional().transpose());
        Ok((
            rows.collect::<Result<_, _>>()?,
            page.next().map(|(job, _)| job + 1),
        ))
    }

    fn job(
        &self,
        id: JobId,
        mut tally: Tally,
        period: &Range<Micros>,
    ) -> rusqlite::Result<UsageRow> {
        let sql = "SELECT started, ended, sums FROM job_usage WHERE job = ?";
        let read = |row: &Row| Ok((row.get(0)?, row.get(1)?, packed(row, 2)?));
        match self
            .db
            .prepare_cached(sql)?
            .query_row([id], read)
            .optional()?
        {
            Some((started, ended, sums))
                if period.contains(&started) && period.contains(&ended) =>
            {
                tally.ended.add(&sums)
            }
            Some(_) => tally.ended = self.across_an_edge(id, period)?,
            None => {}
        }
        self.db
            .prepare_cached("SELECT name, user, group_name FROM jobs WHERE id = ?")?
            .query_row([id], |row| {
                Ok(UsageRow {
                    job: Some(JobLabel {
                        id,
                        user: row.get(1)?,
                        group: row.get(2)?,
                    }),
                    due: None,
                    ..tally.row(row.get(0)?)
                })
            })
    }

    fn across_an_edge(&self, id: JobId, period: &Range<Micros>) -> rusqlite::Result<Sums> {
        let sql = "SELECT job, attempt, started, ended, cpu, mem, gpu, cpu_seconds, peak_memory FROM attempts
                   WHERE job IN (SELECT ?1 UNION SELECT id FROM jobs WHERE within = ?1) AND started < ?2 AND ended >= ?3";
        let (mut statement, mut owners, mut sums) = (
            self.db.prepare_cached(sql)?,
            Owners::default(),
            Sums::default(),
        );
        let mut rows = statement.query((id, period.end, period.start))?;
        while let Some(row) = rows.next()? {
            let (job, attempt, started, ended, cpu, mem, gpu, cpu_seconds, peak_memory) =
                row.try_into()?;
            let span = Span {
                job,
                attempt,
                started,
                ended,
                size: [cpu, mem, gpu],
                cpu_seconds,
                peak_memory,
            };
            owners
                .of(self.db, job)?
                .into_iter()
                .for_each(|owner| sums.add(&span.within(period, owner)));
        }
        Ok(sums)
    }
}
