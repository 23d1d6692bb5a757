use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::{Action, Change, Code, Error};

use super::ChosenJobs;

/// Start no more of these jobs' tasks. Those that are running go on
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir hold 7
  weir release 7")]
pub struct Hold {
    #[command(flatten)]
    jobs: ChosenJobs,
}

/// Let held jobs go on
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir release 7
  weir release --all")]
pub struct Release {
    #[command(flatten)]
    jobs: ChosenJobs,
}

impl Hold {
    pub async fn run(self, client: Client) -> Outcome {
        change(client, &self.jobs, Action::Hold).await
    }
}

impl Release {
    pub async fn run(self, client: Client) -> Outcome {
        change(client, &self.jobs, Action::Release).await
    }
}

async fn change(mut client: Client, jobs: &ChosenJobs, action: Action) -> Outcome {
    let changed = client
        .change(&Change {
            jobs: jobs.selection(),
            action,
        })
        .await?;
    jobs.note_if_none(changed.changed);
    match changed.already_ended.first() {
        Some(id) => Err(Error::new(
            Code::Conflict,
            format!("job {id} has already ended"),
            format!("see `weir job {id}`"),
        )
        .into()),
        None => Ok(0),
    }
}
