//! The arguments by which a command names jobs.

use weir_protocol::{Error, JobId, Selection};

use crate::show;

pub fn job_id(text: &str) -> Result<JobId, Error> {
    text.trim().parse().map_err(|_| {
        Error::invalid(
            format!("`{text}` is not a job id"),
            "ids are numbers: see `weir jobs`",
        )
    })
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct ChosenJobs {
    #[arg(value_name = "ID", value_parser = job_id)]
    ids: Vec<JobId>,
    /// All your jobs
    #[arg(long)]
    all: bool,
    /// All the jobs of this user. Only an administrator may change another's
    #[arg(long, short, value_name = "USER")]
    user: Option<String>,
}

impl ChosenJobs {
    pub fn selection(&self) -> Selection {
        Selection {
            ids: self.ids.clone(),
            all: self.all,
            user: self.user.clone(),
        }
    }

    /// A user's name that is mistyped would otherwise look like success.
    pub fn note_if_none(&self, changed: u64) {
        if let Some(user) = &self.user
            && changed == 0
        {
            show::note(&format!("user {user} has no unfinished job"));
        }
    }
}
