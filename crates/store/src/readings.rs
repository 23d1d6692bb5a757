//! Demand, quota and allocated, each added up over all time like a meter. Any period is the
//! difference of two readings, so old ones can simply be thinned out.

use rusqlite::{Connection, OptionalExtension};
use serde::de::DeserializeOwned;
use weir_core::SECOND;
use weir_protocol::Error;
use weir_protocol::units::Micros;
use weir_records::{Reading, Totals, add_totals};

use crate::Store;
use crate::sql::{execute, packed};

const HOUR: Micros = 3600 * SECOND;
/// Past each age, only the first and last readings in each slot of this length are kept.
const THINNING: [(Micros, Micros); 3] = [
    (HOUR, HOUR / 6),
    (48 * HOUR, HOUR),
    (40 * 24 * HOUR, 24 * HOUR),
];
/// The engine waits while readings are deleted, so few go at once.
const READINGS_AT_A_TIME: usize = 100;
/// The instant of the reading that was written last. Any that are later were made by a clock that
/// was ahead.
const LATEST: &str = "(SELECT latest_reading FROM clocks)";

impl Store {
    /// A reading that cannot be read is passed over for the one before it.
    pub fn last_reading(&self) -> Result<Reading, Error> {
        let read = |row: &rusqlite::Row| {
            Ok(Reading {
                at: row.get(0)?,
                groups: packed(row, 1)?,
                users: packed(row, 2)?,
            })
        };
        let sql =
            format!("SELECT at, groups, users FROM readings WHERE at <= {LATEST} ORDER BY at DESC");
        self.with_db(|db| {
            let mut statement = db.prepare(&sql)?;
            let latest = statement.query_map([], read)?.find_map(Result::ok);
            Ok(latest.unwrap_or_default())
        })
    }
}

/// One column at an instant, in proportion between the readings on either side. `unstored` are the
/// latest, in order.
pub(crate) fn at<K: Clone + Ord + DeserializeOwned, const N: usize>(
    db: &Connection,
    column: &str,
    unstored: &[(Micros, &Totals<K, N>)],
    instant: Micros,
) -> rusqlite::Result<Totals<K, N>>
where
    [f64; N]: DeserializeOwned,
{
    let stored = |condition: &str| {
        let mut statement = db.prepare_cached(&format!(
            "SELECT at, {column} FROM readings WHERE at <= {LATEST} AND {condition} LIMIT 1"
        ))?;
        statement
            .query_row([instant], |row| {
                Ok((row.get::<_, Micros>(0)?, packed::<Totals<K, N>>(row, 1)?))
            })
            .optional()
    };
    let own = |&(at, totals): &(Micros, &Totals<K, N>)| (at, totals.clone());
    let before = unstored
        .iter()
        .rfind(|(at, _)| *at <= instant)
        .map(own)
        .or(stored("at <= ? ORDER BY at DESC")?);
    let after = stored("at > ? ORDER BY at")?
        .or_else(|| unstored.iter().find(|(at, _)| *at > instant).map(own));
    Ok(match (before, after) {
        (Some((from, mut totals)), Some((to, mut growth))) => {
            add_totals(&mut growth, &totals, -1.0);
            let fraction = (instant - from) as f64 / (to - from) as f64;
            add_totals(&mut totals, &growth, fraction);
            totals
        }
        (before, after) => before.or(after).unwrap_or_default().1,
    })
}

/// Keeps fewer readings the older they are, and returns how many went.
pub(crate) fn thin(db: &Connection, now: Micros) -> rusqlite::Result<usize> {
    let sql = format!(
        "DELETE FROM readings WHERE at IN (SELECT at FROM (
             SELECT at, lag(at) OVER line AS earlier, lead(at) OVER line AS later FROM readings
             WHERE at < ?1 AND at <= {LATEST} WINDOW line AS (ORDER BY at)
         ) WHERE earlier / ?2 = later / ?2 LIMIT ?3)"
    );
    let mut deleted = 0;
    for (age, slot) in THINNING {
        deleted += execute(
            db,
            &sql,
            (now.saturating_sub(age), slot, READINGS_AT_A_TIME),
        )?;
    }
    Ok(deleted)
}

/// Returns how many went. The last one before the history's start stays, for later ones to be
/// measured from.
pub(crate) fn prune(db: &Connection, before: Micros) -> rusqlite::Result<usize> {
    let sql = format!(
        "DELETE FROM readings WHERE at IN
         (SELECT at FROM readings WHERE at < ? AND at <= {LATEST} ORDER BY at DESC LIMIT ? OFFSET 1)"
    );
    execute(db, &sql, (before, READINGS_AT_A_TIME))
}

#[cfg(test)]
mod tests {
    use weir_records::Record;

    use super::*;
    use crate::write::write_record;

    #[test]
    fn thinning_keeps_use_in_the_hour_that_it_belongs_to() {
        let db = crate::migrate::empty_store();
        // Twenty busy minutes, and as many again a day later.
        for (start, before) in [(100 * HOUR, 0.0), (124 * HOUR, 20.0)] {
            for minute in 0..=20 {
                let groups = [(
                    "g".into(),
                    [("cpu".into(), [before + minute as f64; 3])].into(),
                )]
                .into();
                let record = Record::Reading(Reading {
                    at: start + minute * HOUR / 60,
                    groups,
                    ..Reading::default()
                });
                write_record(&db, &record, 0, &mut Default::default()).unwrap();
            }
        }
        assert_eq!(thin(&db, 200 * HOUR), Ok(38));
        let total = |instant| at::<String, 3>(&db, "groups", &[], instant).unwrap()["g"]["cpu"][1];
        assert_eq!(
            [0, 100 * HOUR + HOUR / 6, 101 * HOUR, 124 * HOUR, 999 * HOUR].map(total),
            [0.0, 10.0, 20.0, 20.0, 40.0]
        );
    }
}
