//! Who has had what.

use axum::extract::{Query, State};
use axum::{Extension, Json};
use weir_protocol::Error;
use weir_protocol::units::{self, show_instant};
use weir_protocol::usage::{UsageQuery, UsageReport};

use super::access::Who;
use super::extract::Checked;
use super::{Answer, App};

const USUAL_PERIOD: u64 = 30 * 86_400;
/// The end of the year 9998.
const LAST_SECOND: u64 = 253_370_764_800;

/// Report usage by group, user or job
///
/// A task that crosses an edge of the period counts for its part inside, and one that runs counts until now.
#[utoipa::path(
    get, path = "/v1/usage", operation_id = "usage", tag = "cluster",
    params(UsageQuery),
    responses((status = OK, description = "Done", body = UsageReport)),
)]
pub async fn report(
    State(manager): App,
    Extension(caller): Who,
    Checked(Query(wanted)): Checked<Query<UsageQuery>>,
) -> Answer<UsageReport> {
    let until = wanted
        .until
        .unwrap_or(units::now() / 1_000_000 + 1)
        .min(LAST_SECOND);
    let since = wanted
        .since
        .unwrap_or(until.saturating_sub(USUAL_PERIOD))
        .min(LAST_SECOND);
    if since > until {
        let [since, until] = [since, until].map(|second| show_instant(second as f64));
        return Err(Error::invalid(
            format!("the period would begin at {since}, after its end at {until}"),
            "begin it earlier",
        )
        .into());
    }
    let _turn = manager.readers.turn_of(&caller.account.name).await;

    Ok(Json(
        manager
            .readers
            .books(&manager.engine, true, move |books| {
                books.usage(&wanted, since..until)
            })
            .await?,
    ))
}
