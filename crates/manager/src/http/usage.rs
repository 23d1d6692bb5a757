//! Who has had what.

use axum::extract::{Query, State};
use axum::{Extension, Json};
use weir_core::SECOND;
use weir_protocol::Error;
use weir_protocol::units::{self, show_instant};
use weir_protocol::usage::{UsageQuery, UsageReport};

use super::App;
use super::caller::{Authenticated, Caller};
use super::error::JsonResult;
use super::extract::Checked;
use crate::Manager;

/// A query that names no beginning covers about a month.
const DEFAULT_PERIOD_SECONDS: u64 = 30 * 86_400;
/// The end of the year 9998. A much later instant could not be shown as a date.
const LAST_SECOND: u64 = 253_370_764_800;

/// Report usage by group, user or job
#[utoipa::path(
    get, path = "/v1/usage", operation_id = "usage", tag = "cluster",
    description = "A task that crosses an edge of the period counts for its part inside, \
        and one that runs counts until now.",
    params(UsageQuery),
    responses((status = OK, description = "Done", body = UsageReport)),
)]
pub async fn report(
    State(manager): App,
    Extension(caller): Authenticated,
    Checked(Query(wanted)): Checked<Query<UsageQuery>>,
) -> JsonResult<UsageReport> {
    Ok(Json(usage_report(&manager, &caller, wanted).await?))
}

pub async fn usage_report(
    manager: &Manager,
    caller: &Caller,
    query: UsageQuery,
) -> Result<UsageReport, Error> {
    let next_second = units::now() / SECOND + 1;
    let until = query.until.unwrap_or(next_second).min(LAST_SECOND);
    let default_since = until.saturating_sub(DEFAULT_PERIOD_SECONDS);
    let since = query.since.unwrap_or(default_since).min(LAST_SECOND);
    if since > until {
        let since = show_instant(since as f64);
        let until = show_instant(until as f64);
        let message = format!("the period would begin at {since}, after its end at {until}");
        return Err(Error::invalid(message, "begin it earlier"));
    }
    let _permit = manager.readers.long_read_permit(&caller.account.name).await;
    let reading = manager
        .readers
        .accounting(&manager.engine, true, move |accounting| {
            accounting.usage(&query, since..until)
        });
    reading.await
}
