use std::error::Error;

use futures_util::future::try_join_all;
use weir_client::{Client, Key, Remote};
use weir_protocol::units::{CPU, GPU, MEM, Micros};
use weir_protocol::{Resources, Run, Submission};

/// Many clients submit at once, so that their jobs share the manager's commits.
const CLIENTS: u64 = 200;
const HOUR: Micros = 3_600_000_000;
const YEAR: Micros = 365 * 24 * HOUR;
/// Every job starts at least this long ago, so that none ends in the future.
const LONGEST_RUN: Micros = 4 * HOUR;

/// Submit jobs one by one, which stand-in agents report as having run for up to four hours over the
/// past year
#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    jobs: u64,
    /// One for each user
    #[arg(long)]
    token: Vec<String>,
    #[arg(long)]
    group: Vec<String>,
}

pub fn run(options: Options) -> Result<(), Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let clients = (0..CLIENTS).map(|first| submit_share(&options, first));
    runtime.block_on(try_join_all(clients))?;
    Ok(())
}

/// Submits one client's share of the jobs, starting with job number `first`.
async fn submit_share(options: &Options, first: u64) -> Result<(), weir_protocol::Error> {
    let token = &options.token[first as usize % options.token.len()];
    let mut client = Client::remote(Remote::from_token(token)?);
    let mut random = fastrand::Rng::with_seed(first);
    for number in (first..options.jobs).step_by(CLIENTS as usize) {
        let submission = random_job(options, number, &mut random);
        client.submit(&submission, &Key::fresh()).await?;
    }
    Ok(())
}

fn random_job(options: &Options, number: u64, random: &mut fastrand::Rng) -> Submission {
    let ago = LONGEST_RUN + YEAR / options.jobs * (options.jobs - number);
    let length = random.u64(..LONGEST_RUN);
    let command = ["past".into(), ago.to_string(), length.to_string()];
    let stage = ["train", "evaluate", "preprocess"][random.usize(..3)];
    let group = random.choice(&options.group).cloned();
    let resources = [
        (CPU.into(), 1000),
        (MEM.into(), 2 << 30),
        (GPU.into(), random.u64(..2) * 1000),
    ];
    Submission {
        run: Run {
            command: command.map(Into::into).into(),
            folder: "/".into(),
            ..Run::default()
        },
        name: Some(format!("{stage}-{number}")),
        group,
        resources: Resources(resources.into()),
        ..Submission::default()
    }
}
