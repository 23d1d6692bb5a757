//! Commands that stay for a job's whole life ride out a restart of the cluster.

use std::time::{Duration, Instant};

use weir_api::{Code, Error};

use crate::show;

const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(100);
const SPEAK_AFTER: u32 = 20;

/// Repeats a request that is safe to repeat for as long as a restart may take.
pub async fn patiently<T>(mut request: impl AsyncFnMut() -> Result<T, Error>) -> Result<T, Error> {
    let mut failures = 0;
    let mut since = Instant::now();
    loop {
        let began = Instant::now();
        let error = match request().await {
            Err(error) if matches!(error.code, Code::NoCluster | Code::Unavailable) => error,
            result => return result,
        };
        // A request that stayed open for a while had reached the cluster, so this is a new outage.
        if failures == 0 || began.elapsed() > Duration::from_secs(1) {
            (failures, since) = (0, Instant::now());
        }
        failures += 1;
        if since.elapsed() > PATIENCE {
            return Err(error);
        } else if failures == SPEAK_AFTER {
            show::note(&format!("{}; trying again for a minute", error.message));
        }
        tokio::time::sleep(PAUSE).await;
    }
}
