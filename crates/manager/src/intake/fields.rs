//! Checks of the fields that submissions, requests and launches share.

use weir_config::Config;
use weir_protocol::agent::{GROUP_VARIABLE, STEP_VARIABLE, TASK_TOKEN_VARIABLE, TOKEN_VARIABLE};
use weir_protocol::limits::*;
use weir_protocol::text::{OsText, check_length, shorten};
use weir_protocol::units::{self, CPU, MEM, Micros, show_size};
use weir_protocol::{
    Code, Error, Labels, Output, PatternValues, Resources, Wrapped, expand_pattern,
};

pub fn too_large(what: &str, bytes: usize, limit: usize, hint: &str) -> Result<(), Error> {
    if bytes > limit {
        let message = format!(
            "{what} is {bytes} bytes long, and the limit is {}",
            show_size(limit as u64)
        );
        return Err(Error::new(Code::TooLarge, message, hint));
    }
    Ok(())
}

/// Refuses what the kernel would.
pub fn check_text(what: impl Fn() -> String, text: &[u8]) -> Result<(), Error> {
    if text.contains(&0) {
        return Err(Error::invalid(
            format!("{} has a NUL byte", what()),
            "remove it; no program could be given it",
        ));
    }
    if text.len() > MAX_ARGUMENT_BYTES {
        too_large(
            &what(),
            text.len(),
            MAX_ARGUMENT_BYTES,
            "put the text in a file",
        )?;
    }
    Ok(())
}

fn check_size(what: &str, texts: &[OsText], limit: usize, hint: &str) -> Result<(), Error> {
    // Each also costs the kernel a terminator and a pointer.
    too_large(
        what,
        texts.iter().map(|text| text.0.len() + 9).sum(),
        limit,
        hint,
    )
}

pub fn check_command(command: &[OsText]) -> Result<(), Error> {
    if command.first().is_none_or(|program| program.0.is_empty()) {
        return Err(Error::invalid(
            "there is no command to run",
            "put one after `--`, as in `weir run -- hostname`",
        ));
    }
    check_size(
        "the command",
        command,
        MAX_COMMAND_BYTES,
        "put the arguments in a file, or use --each-line",
    )?;
    command
        .iter()
        .enumerate()
        .try_for_each(|(number, argument)| check_text(|| format!("argument {number}"), &argument.0))
}

/// Leaves out the submitter's own tokens, group and step, which are neither to be stored nor passed
/// on.
pub fn check_environment(mut entries: Vec<OsText>) -> Result<Vec<OsText>, Error> {
    entries.retain(|entry| {
        ![
            TOKEN_VARIABLE,
            TASK_TOKEN_VARIABLE,
            GROUP_VARIABLE,
            STEP_VARIABLE,
        ]
        .iter()
        .any(|name| entry.variable() == name.as_bytes())
    });
    check_size(
        "the environment",
        &entries,
        MAX_ENVIRONMENT_BYTES,
        "unset the large variables",
    )?;
    for entry in &entries {
        let what = || {
            format!(
                "the variable {}",
                shorten(&String::from_utf8_lossy(entry.variable()), 60)
            )
        };
        check_text(what, &entry.0)?;
        if !entry.0.contains(&b'=') {
            return Err(Error::invalid(
                format!("{} has no value", what()),
                "write each as NAME=value",
            ));
        }
    }
    Ok(entries)
}

pub fn check_place(folder: &OsText, output: &Output) -> Result<(), Error> {
    check_text(|| "the folder".into(), &folder.0)?;
    if !folder.0.starts_with(b"/") {
        let message = format!(
            "the folder `{}` is not an absolute path",
            shorten(&folder.lossy(), 200)
        );
        return Err(Error::invalid(message, "start it with /"));
    }
    if let Output::File(pattern) = output {
        check_text(|| "the output pattern".into(), &pattern.0)?;
        expand_pattern(pattern, &PatternValues::default())?;
        if [
            "/dev/stdin",
            "/dev/stdout",
            "/dev/stderr",
            "/dev/fd/",
            "/proc/self/",
        ]
        .iter()
        .any(|own| pattern.lossy().starts_with(own))
        {
            let message = format!(
                "{} exists only for the command that submits",
                pattern.lossy()
            );
            return Err(Error::invalid(
                message,
                "name a file, or pipe the output of `weir run`",
            ));
        }
    }
    Ok(())
}

pub fn check_count(number: usize, what: &str, limit: usize) -> Result<(), Error> {
    if number > limit {
        return Err(Error::new(
            Code::TooLarge,
            format!("{number} {what} are too many"),
            format!("use at most {limit}"),
        ));
    }
    Ok(())
}

pub fn check_labels(labels: &Labels) -> Result<(), Error> {
    check_count(labels.len(), "labels", MAX_LABELS)?;
    labels
        .iter()
        .flat_map(|(key, value)| [key, value])
        .try_for_each(|text| check_length("label", text))
}

pub fn check_resources(resources: &Resources) -> Result<(), Error> {
    check_count(
        resources.0.len(),
        "kinds of resource",
        MAX_RESOURCES_IN_A_JOB,
    )?;
    resources.check_names()?;
    resources.whole_gpus().map(drop)
}

/// It is only shown, so only its size matters.
pub fn check_wrapped(wrapped: &Wrapped) -> Result<(), Error> {
    check_size(
        "the wrapped command",
        &wrapped.command,
        MAX_COMMAND_BYTES,
        "put the arguments in a file",
    )?;
    check_text(|| "the wrapped folder".into(), &wrapped.folder.0)?;
    match &wrapped.output {
        Output::File(pattern) => check_text(|| "the wrapped output pattern".into(), &pattern.0),
        Output::Kept | Output::None => Ok(()),
    }
}

pub fn task_resources(mut resources: Resources, config: &Config) -> Result<Resources, Error> {
    check_resources(&resources)?;
    resources.0.entry(CPU.into()).or_insert(1000);
    resources.0.entry(MEM.into()).or_insert(config.default_mem);
    resources.0.retain(|_, amount| *amount > 0);
    Ok(resources)
}

pub fn time_limit(seconds: Option<f64>) -> Result<Option<Micros>, Error> {
    match seconds.map(units::duration_from_seconds).transpose()? {
        Some(0) => Err(Error::invalid(
            "a time limit of 0 would let nothing run",
            "leave it out to have no limit",
        )),
        limit => Ok(limit),
    }
}
