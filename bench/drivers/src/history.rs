use std::error::Error;

use futures_util::future::try_join_all;
use weir_client::{Client, Key, Remote};
use weir_protocol::units::{CPU, GPU, MEM};
use weir_protocol::{Resources, Run, Submission};

const AT_ONCE: u64 = 200;
const HOUR: u64 = 3_600_000_000;
const YEAR: u64 = 365 * 24 * HOUR;

/// Submit jobs one by one, which stand-in agents report as having run for up to four hours over the past year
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
    let submit_some = async |first: u64| {
        let mut client = Client::remote(Remote::from_token(
            &options.token[first as usize % options.token.len()],
        )?);
        let mut random = fastrand::Rng::with_seed(first);
        for number in (first..options.jobs).step_by(AT_ONCE as usize) {
            let ago = 4 * HOUR + YEAR / options.jobs * (options.jobs - number);
            let submission = Submission {
                run: Run {
                    command: [
                        "past".into(),
                        ago.to_string(),
                        random.u64(..4 * HOUR).to_string(),
                    ]
                    .map(Into::into)
                    .into(),
                    folder: "/".into(),
                    ..Run::default()
                },
                name: Some(format!(
                    "{}-{number}",
                    ["train", "evaluate", "preprocess"][random.usize(..3)]
                )),
                group: random.choice(&options.group).cloned(),
                resources: Resources(
                    [
                        (CPU.into(), 1000),
                        (MEM.into(), 2 << 30),
                        (GPU.into(), random.u64(..2) * 1000),
                    ]
                    .into(),
                ),
                ..Submission::default()
            };
            client.submit(&submission, &Key::fresh()).await?;
        }
        Ok::<_, weir_protocol::Error>(())
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(try_join_all((0..AT_ONCE).map(submit_some)))?;
    Ok(())
}
