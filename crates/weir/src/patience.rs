//! Commands that stay for a job's whole life ride out a restart of the cluster.

use weir_api::Error;

use crate::show;

pub async fn patiently<T>(request: impl AsyncFnMut() -> Result<T, Error>) -> Result<T, Error> {
    weir_api::patiently(request, |error| show::note(&format!("{}; trying again for a minute", error.message)))
        .await
}
