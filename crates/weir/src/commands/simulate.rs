use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use weir_console::failure::{Failure, Outcome};
use weir_protocol::Error;
use weir_protocol::units::{self, CPU};
use weir_sim::report::{self, Recorder};
use weir_sim::trace::{self, Contents, GroupBy};
use weir_sim::{JobResult, Policy, Simulation, Summary, Workload};

use crate::show::{self, Format};

/// The bar reads the clock, which costs as much as a quiet instant, so it is updated only once in
/// this many.
const INSTANTS_PER_BAR_UPDATE: u64 = 64;
/// Often enough for the spinner to look alive.
const SPINNER_INTERVAL: Duration = Duration::from_millis(100);

/// Replay a scenario or a workload log in virtual time. Needs no cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir simulate scenario.toml --events -               watch each task start and end
  weir simulate KTH-SP2.swf.gz --policy easy --json    the figures for EASY backfilling
  weir simulate history.txt --config lab.toml --report report.html

with history.txt from Slurm:
  sacct --allusers --parsable2 --starttime now-90days \\
    --format JobID,User,Account,Submit,Start,Elapsed,NCPUS,Timelimit,AllocTRES > history.txt")]
pub struct Simulate {
    /// A scenario in TOML, an SWF log or a sacct dump, gzipped or not
    file: PathBuf,
    /// weir, fifo (a plain queue) or easy (that queue with EASY backfilling)
    #[arg(long, default_value = "weir")]
    policy: Policy,
    /// The size of the machine that a log is replayed on [default: from the log]
    #[arg(long, value_name = "N", value_parser = machine_size)]
    cpus: Option<u64>,
    /// What a log's jobs are shared out by; for sacct, `group` is the account [default: user]
    #[arg(long, value_name = "WHAT", value_parser = group_by())]
    group_by: Option<GroupBy>,
    /// Groups and policy settings to try on a log, and for a sacct dump the [[nodes]] to run it on
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Write a line of JSON for each event; `-` prints them in place of the summary
    #[arg(long, value_name = "PATH")]
    events: Option<PathBuf>,
    /// Run all three policies, and write an HTML page that compares them
    #[arg(long, value_name = "PATH")]
    report: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn machine_size(text: &str) -> Result<u64, Error> {
    let cpus = units::parse_amount(CPU, text)?;
    if cpus < units::scale(CPU) {
        return Err(Error::invalid("no job would fit", "use 1 or more"));
    }
    Ok(cpus)
}

fn group_by() -> impl TypedValueParser<Value = GroupBy> {
    PossibleValuesParser::new(["user", "group"]).map(|by| {
        if by == "user" {
            GroupBy::User
        } else {
            GroupBy::Group
        }
    })
}

impl Simulate {
    pub fn run(self) -> Outcome {
        self.check_outputs()?;
        let (workload, notes) = self.load()?;
        for note in &notes {
            show::note(note);
        }
        // Both files are made now, so that a bad path shows before a long run. The check is
        // repeated between them, as the report's path may be a link to the events' new file.
        let mut events = self.events.as_deref().map(Output::create).transpose()?;
        self.check_outputs()?;
        let page = self.report.as_deref().map(Output::create).transpose()?;

        let summary = match page {
            None => play(&workload, self.policy, events.as_mut(), None)?.0,
            Some(mut page) => {
                let mut runs = Vec::new();
                for policy in Policy::ALL {
                    let mut recorder = Recorder::new(&workload);
                    let events = events.as_mut().filter(|_| policy == self.policy);
                    let (summary, results) = play(&workload, policy, events, Some(&mut recorder))?;
                    runs.push(recorder.finish(policy, summary, results));
                }
                let title = self.file.file_name().unwrap_or_default().to_string_lossy();
                let html = report::page(&title, &workload, &notes, &runs);
                page.write(|out| out.write_all(html.as_bytes()))?;
                page.write(Write::flush)?;
                runs.into_iter()
                    .find(|run| run.policy == self.policy)
                    .expect("every policy has run")
                    .summary
            }
        };
        let mut outputs = self.events.iter().chain(&self.report);
        let is_stdout_taken = outputs.any(|path| is_stdout(path));
        if self.format.json {
            show::json(&summary)?;
        } else if !is_stdout_taken {
            print(&summary, &workload)?;
        }
        Ok(0)
    }

    fn load(&self) -> Result<(Workload, Vec<String>), Error> {
        let _spinner = progress(None, "reading");
        let scenario = match trace::open(&self.file)? {
            Contents::Scenario(scenario) => scenario,
            Contents::Trace(trace) => {
                let (config, nodes) = match &self.config {
                    Some(path) => weir_config::load_for_replay(path)?,
                    None => Default::default(),
                };
                if self.cpus.is_some() && !nodes.is_empty() {
                    let message =
                        "both --cpus and the configuration's [[nodes]] describe the machine";
                    return Err(Error::invalid(message, "leave out one of them"));
                }
                let group_by = self.group_by.unwrap_or_default();
                return trace.read(trace::Options {
                    cpus: self.cpus,
                    group_by,
                    config,
                    nodes,
                });
            }
        };
        let for_logs = [
            (self.cpus.is_some(), "--cpus", "[[nodes]]"),
            (self.group_by.is_some(), "--group-by", "[[jobs]]"),
            (self.config.is_some(), "--config", "[groups] and [policy]"),
        ];
        if let Some((_, option, tables)) = for_logs.into_iter().find(|&(is_given, ..)| is_given) {
            let message = format!(
                "{option} is for logs, and {} is a scenario",
                self.file.display()
            );
            return Err(Error::invalid(
                message,
                format!("leave it out, and change the scenario's {tables}"),
            ));
        }
        Ok(((*scenario).into(), Vec::new()))
    }

    /// Compares files and not paths, as links give a file many.
    fn check_outputs(&self) -> Result<(), Error> {
        let identity = |path: &Path| {
            fs::metadata(path)
                .ok()
                .filter(|file| file.is_file())
                .map(|file| (file.dev(), file.ino()))
        };
        let mut taken = vec![("the input", &self.file)];
        taken.extend(self.config.iter().map(|path| ("the configuration", path)));
        for (option, path) in [("--events", &self.events), ("--report", &self.report)] {
            let Some(path) = path else { continue };
            let is_same = |other: &PathBuf| {
                other == path || identity(path).is_some_and(|file| identity(other) == Some(file))
            };
            if let Some((what, other)) = taken.iter().find(|(_, other)| is_same(other)) {
                let message = format!("{option} would overwrite {what}, {}", other.display());
                return Err(Error::invalid(message, "give it another path"));
            }
            taken.push(("the events", path));
        }
        Ok(())
    }
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

struct Output<'a> {
    path: &'a Path,
    writer: BufWriter<Box<dyn Write>>,
}

impl<'a> Output<'a> {
    fn create(path: &'a Path) -> Result<Self, Error> {
        let writer: Box<dyn Write> = if is_stdout(path) {
            Box::new(io::stdout())
        } else {
            Box::new(File::create(path).map_err(|cause| Error::file("write", path, cause))?)
        };
        Ok(Self {
            path,
            writer: BufWriter::new(writer),
        })
    }

    fn write(
        &mut self,
        write: impl FnOnce(&mut BufWriter<Box<dyn Write>>) -> io::Result<()>,
    ) -> Result<(), Failure> {
        write(&mut self.writer).map_err(|cause| {
            if is_stdout(self.path) {
                cause.into()
            } else {
                Error::file("write", self.path, cause).into()
            }
        })
    }
}

/// Draws on stderr, and only if that is a terminal.
fn progress(jobs: Option<usize>, doing: &str) -> ProgressBar {
    let (bar, template) = match jobs {
        Some(jobs) => (
            ProgressBar::new(jobs as u64),
            "{msg} {wide_bar} {human_pos}/{human_len} jobs, {eta} left",
        ),
        None => (ProgressBar::new_spinner(), "{msg} {spinner}"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is sound");
    let bar = bar
        .with_style(style)
        .with_message(doing.to_owned())
        .with_finish(ProgressFinish::AndClear);
    if jobs.is_none() {
        bar.enable_steady_tick(SPINNER_INTERVAL);
    }
    bar
}

fn play(
    workload: &Workload,
    policy: Policy,
    mut output: Option<&mut Output>,
    mut recorder: Option<&mut Recorder>,
) -> Result<(Summary, Vec<JobResult>), Failure> {
    let mut simulation = Simulation::new(workload, policy)?;
    // A bar would be drawn over the events.
    let prints_events = output.as_ref().is_some_and(|output| is_stdout(output.path));
    let bar = if prints_events {
        ProgressBar::hidden()
    } else {
        progress(Some(workload.jobs.len()), &policy.to_string())
    };
    let mut instants = 0_u64;
    while let Some(events) = simulation.advance() {
        if let Some(output) = &mut output {
            output.write(|out| {
                for event in events.iter() {
                    serde_json::to_writer(&mut *out, event)?;
                    writeln!(out)?;
                }
                Ok(())
            })?;
        }
        if let Some(recorder) = &mut recorder {
            recorder.observe(&mut simulation);
        }
        instants += 1;
        if instants.is_multiple_of(INSTANTS_PER_BAR_UPDATE) {
            bar.set_position(simulation.jobs_done() as u64);
        }
    }
    if let Some(output) = output {
        output.write(Write::flush)?;
    }
    Ok(simulation.finish())
}

fn print(summary: &Summary, workload: &Workload) -> io::Result<()> {
    let unfinished = match summary.unfinished {
        0 => String::new(),
        count => format!(", of which {} unfinished", report::number(count)),
    };
    let by_resource = summary.utilisation_by_resource.iter();
    let utilisation: Vec<_> = by_resource
        .map(|(name, part)| format!("{name} {:.1}%", part * 100.0))
        .collect();
    let mut rows = vec![
        ("Policy", summary.policy.clone()),
        ("Machine", report::machine(workload)),
        ("Jobs", report::number(summary.jobs) + &unfinished),
        ("Skipped", report::number(summary.skipped)),
    ];
    for (cause, &count) in &summary.skipped_by_cause {
        rows.push(("", format!("  {}: {cause}", report::number(count))));
    }
    rows.extend([
        ("Duration", report::span(summary.duration)),
        (
            "CPU-seconds",
            report::number(summary.cpu_seconds.round() as u64),
        ),
        (
            "Utilisation",
            if utilisation.is_empty() {
                "0%".into()
            } else {
                utilisation.join(", ")
            },
        ),
        ("Mean wait", report::span(summary.mean_wait)),
        ("Longest wait", report::span(summary.max_wait)),
        ("Mean slowdown", format!("{:.1}", summary.mean_slowdown)),
        (
            "In-share wait",
            format!(
                "{} for 95% of {} jobs",
                report::span(summary.in_share_wait_p95),
                report::number(summary.in_share_jobs)
            ),
        ),
        (
            "Idle while work fits",
            format!("{:.1}%", summary.idle_while_work_fits * 100.0),
        ),
        ("Evictions", report::number(summary.evictions)),
    ]);
    show::table(
        None,
        rows.into_iter().map(|(name, value)| [name.into(), value]),
    )
}
