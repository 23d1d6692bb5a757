//! A panic while a request is handled fails that request. Any other ends the process, because a
//! restart recovers from the store, and half a manager or half an agent does not.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook, take_hook};
use std::pin::pin;
use std::task::Poll;

use weir_engine::stopping;
use weir_protocol::{Code, Error};

thread_local! {
    static IS_HANDLING_A_REQUEST: Cell<bool> = const { Cell::new(false) };
}

/// The program calls this first. Without it, tokio would let a panic end one task in silence.
pub fn abort_on_panics_outside_requests() {
    let report = take_hook();
    set_hook(Box::new(move |panic| {
        report(panic);
        if !IS_HANDLING_A_REQUEST.get() {
            std::process::abort();
        }
    }));
}

/// Runs work that is done for a request, and turns a panic into an error.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, Error> {
    let was_handling = IS_HANDLING_A_REQUEST.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    IS_HANDLING_A_REQUEST.set(was_handling);
    result.map_err(|_| {
        let hint =
            "ask an administrator to report it, with the lines about a panic in the manager's log";
        Error::new(Code::System, "the request ran into a fault in Weir", hint)
    })
}

pub async fn contain_async<T>(work: impl Future<Output = T>) -> Result<T, Error> {
    let mut work = pin!(work);
    poll_fn(|context| match contain(|| work.as_mut().poll(context)) {
        Ok(poll) => poll.map(Ok),
        Err(error) => Poll::Ready(Err(error)),
    })
    .await
}

/// Runs slow work where it holds up neither the engine nor other requests.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let result = tokio::task::spawn_blocking(|| contain(work)?).await;
    result.unwrap_or_else(|_| Err(stopping()))
}

/// Runs work to its end even if the client hangs up, so that it is not left half done.
pub async fn to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let result = tokio::spawn(async { contain_async(work).await? }).await;
    result.unwrap_or_else(|_| Err(stopping()))
}
