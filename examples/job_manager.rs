//! A job manager that runs a list of commands in up to four grants, and shrinks when they are
//! recalled.
//!
//! With a cluster up: `cargo run --example job_manager`

use std::collections::VecDeque;

use weir_api::grants::{Closing, Event, Exited, Launch, Opening, Request, Return, TaskInGrant};
use weir_api::{Client, Code, Error, Home, JobManager, ReasonCode, State};

/// There are more tasks than grants, so that each grant runs several.
const TASKS: u64 = 12;
const MAX_GRANTS: u64 = 4;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let opening = Opening {
        name: Some("squares".into()),
        ..Opening::default()
    };
    let mut manager = JobManager::open(Client::new(Home::from_env()?), opening).await?;
    let workers = |unfinished: u64| Request {
        count: unfinished.min(MAX_GRANTS),
        ..Request::default()
    };
    manager.request("workers", &workers(TASKS)).await?;

    let mut todo: VecDeque<_> = (0..TASKS).map(|number| number.to_string()).collect();
    let mut unfinished = TASKS;
    let mut failure = None;
    while unfinished > 0 && failure.is_none() {
        match manager.next_event().await? {
            Some(Event::Granted(grant)) => feed(&mut manager, grant.id, &mut todo).await?,
            Some(Event::Exited(Exited {
                grant,
                state: State::Succeeded,
                ..
            })) => {
                unfinished -= 1;
                feed(&mut manager, grant, &mut todo).await?;
            }
            Some(Event::Exited(Exited {
                reason: Some(reason),
                ..
            })) if reason.code != ReasonCode::Evicted => failure = Some(reason.message),
            Some(
                Event::Exited(Exited { grant, name, .. })
                | Event::Unstarted(TaskInGrant { grant, name, .. }),
            ) => {
                // The task was evicted or never started, so it goes back in the queue.
                todo.extend(name);
                manager.request("workers", &workers(unfinished)).await?;
                feed(&mut manager, grant, &mut todo).await?;
            }
            Some(_) => {}
            None => failure = Some("the job was ended".into()),
        }
    }
    println!(
        "job {} ran {} tasks; `weir logs` has their output",
        manager.job.id,
        TASKS - unfinished
    );
    manager.close(&Closing { failure }).await?;
    Ok(())
}

/// Starts the next task in a grant that is empty, or else returns it.
async fn feed(
    manager: &mut JobManager,
    grant: u64,
    todo: &mut VecDeque<String>,
) -> Result<(), Error> {
    if let Some(number) = todo.pop_front() {
        let command = ["sh", "-c", r#"echo "$0 squared is $(($0 * $0))""#, &number];
        let launch = Launch {
            grant,
            command: command.map(Into::into).into(),
            name: Some(number.clone()),
            ..Launch::default()
        };
        match manager.launch(vec![launch]).await {
            Ok(_) => return Ok(()),
            // The grant is no longer ours to use, so the task waits for another.
            Err(error) if matches!(error.code, Code::Recalled | Code::NoGrant) => {
                todo.push_front(number)
            }
            Err(error) => return Err(error),
        }
    }
    let unused = Return {
        grants: vec![grant],
        again: false,
    };
    manager.give_back(&unused).await?;
    Ok(())
}
