//! Options as `getopt_long` reads them, with its abbreviations and its wording, which scripts have come to rely on.

use std::ffi::OsString;

use crate::fault::Fault;
use crate::report::say;

/// A command's options, as words such as `t/time=`, `H/hold` and `exclusive?`: a letter if it has one, the name, and
/// `=` for a value or `?` for one that may be joined on.
#[derive(Clone, Copy)]
pub struct Syntax {
    pub command: &'static str,
    pub used: &'static [&'static str],
    /// These change nothing that Weir does.
    pub ignored: &'static [&'static str],
    pub refused: &'static [&'static str],
    /// What follows the first operand belongs to that.
    pub stops_at_operand: bool,
}

#[derive(Clone, Copy)]
struct Known {
    letter: Option<char>,
    name: &'static str,
    value: Option<char>,
}

fn known(lists: &'static [&'static str]) -> impl Iterator<Item = Known> + Clone {
    lists.iter().flat_map(|list| list.split_ascii_whitespace()).map(|word| {
        let (letter, name) =
            word.split_once('/').map_or((None, word), |(letter, name)| (letter.chars().next(), name));
        Known {
            letter,
            name: name.trim_end_matches(['=', '?']),
            value: name.chars().last().filter(|last| "=?".contains(*last)),
        }
    })
}

/// Options by their full names, in the order given. One with no value has an empty one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Given {
    pub options: Vec<(&'static str, String)>,
    pub operands: Vec<OsString>,
}

impl Given {
    /// The last of these that was given, which overrides the others.
    pub fn last_of(&self, names: &[&str]) -> Option<(&'static str, &str)> {
        self.options
            .iter()
            .rfind(|(name, _)| names.contains(name))
            .map(|(name, value)| (*name, value.as_str()))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.last_of(&[name]).map(|(_, value)| value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Every item of every use of an option that takes a list.
    pub fn list(&self, wanted: &str) -> Vec<&str> {
        let values = self.options.iter().filter(|(name, _)| *name == wanted);
        values
            .flat_map(|(_, value)| value.split(','))
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .collect()
    }

    pub fn words(&self) -> Vec<String> {
        self.operands.iter().map(|operand| operand.to_string_lossy().into()).collect()
    }

    /// `later` overrides this.
    pub fn then(mut self, later: Self) -> Self {
        self.options.extend(later.options);
        Self { operands: later.operands, ..self }
    }
}

impl Syntax {
    fn all(&self) -> impl Iterator<Item = Known> + Clone {
        known(self.used)
            .chain(known(self.ignored))
            .chain(known(self.refused))
            .chain(known(&["V/version help usage"]))
    }

    pub fn parse(&self, arguments: Vec<OsString>) -> Result<Given, Fault> {
        let (mut given, mut arguments) = (Given::default(), arguments.into_iter());
        while let Some(argument) = arguments.next() {
            let text = argument.to_string_lossy().into_owned();
            if text == "--" {
                break;
            } else if !text.starts_with('-') || text == "-" {
                given.operands.push(argument);
                if self.stops_at_operand {
                    break;
                }
                continue;
            }
            let mut next = || {
                arguments
                    .next()
                    .map(OsString::into_string)
                    .transpose()
                    .map_err(|_| Fault::error(format!("The value of {text} is not UTF-8")))
            };
            if argument.to_str().is_none() {
                return Err(Fault::error(format!("The option {text} is not UTF-8")));
            } else if let Some(long) = text.strip_prefix("--") {
                given.options.push(self.long(long, next)?);
                continue;
            }
            for (at, letter) in text.char_indices().skip(1) {
                let option = self.all().find(|option| option.letter == Some(letter));
                let Known { name, value, .. } =
                    option.ok_or_else(|| self.misuse(format!("invalid option -- '{letter}'")))?;
                let rest = &text[at + letter.len_utf8()..];
                let text = match value {
                    None => String::new(),
                    Some('=') if rest.is_empty() => next()?
                        .ok_or_else(|| self.misuse(format!("option requires an argument -- '{letter}'")))?,
                    Some(_) => rest.into(),
                };
                given.options.push((name, text));
                if value.is_some() {
                    break;
                }
            }
        }
        given.operands.extend(arguments);
        self.check(&given).map(|()| given)
    }

    fn long(
        &self,
        text: &str,
        mut next: impl FnMut() -> Result<Option<String>, Fault>,
    ) -> Result<(&'static str, String), Fault> {
        let (start, joined) =
            text.split_once('=').map_or((text, None), |(start, value)| (start, Some(value)));
        let mut matches: Vec<_> = self.all().filter(|option| option.name.starts_with(start)).collect();
        matches.sort_by_key(|option| option.name);
        let Known { name, value, .. } = match matches[..] {
            [] => return Err(self.misuse(format!("unrecognized option '--{text}'"))),
            [first, ..] if first.name == start || matches.len() == 1 => first,
            _ => {
                let names: String = matches.iter().map(|option| format!(" '--{}'", option.name)).collect();
                return Err(self.misuse(format!("option '--{text}' is ambiguous; possibilities:{names}")));
            }
        };
        match (value, joined) {
            (None, Some(_)) => Err(self.misuse(format!("option '--{name}' doesn't allow an argument"))),
            (Some('='), None) => Ok((
                name,
                next()?.ok_or_else(|| self.misuse(format!("option '--{name}' requires an argument")))?,
            )),
            _ => Ok((name, joined.unwrap_or_default().into())),
        }
    }

    fn misuse(&self, cause: String) -> Fault {
        let fault = Fault::plain(format!("{{}}: {cause}"));
        match self.command {
            "sacct" => fault,
            command => fault
                .and_plain(format!("Try \"{command} --help\" for more information"))
                .with_code(if self.stops_at_operand { 255 } else { 1 }),
        }
    }

    fn check(&self, given: &Given) -> Result<(), Fault> {
        if given.has("version") {
            say(&format!("slurm {}", crate::VERSION))?;
            return Err(Fault::silent(0));
        } else if given.has("help") || given.has("usage") {
            say(&format!("Weir's {} takes these of Slurm's options:", self.command))?;
            for Known { letter, name, value } in known(self.used) {
                let value = value.map_or("", |value| if value == '=' { "=VALUE" } else { "[=VALUE]" });
                say(&format!(
                    "  {:4}--{name}{value}",
                    letter.map_or(String::new(), |letter| format!("-{letter},"))
                ))?;
            }
            return Err(Fault::silent(0));
        }
        known(self.refused)
            .find(|option| given.has(option.name))
            .map_or(Ok(()), |option| Err(Fault::unsupported(&format!("--{}", option.name))))
    }

    /// The options that variables set. `variables` has words such as `TIMELIMIT:time`.
    pub fn environment(&self, prefix: &str, variables: &str) -> Result<Given, Fault> {
        let mut given = Given::default();
        for (variable, name) in variables.split_ascii_whitespace().filter_map(|word| word.split_once(':')) {
            let value = std::env::var(format!("{prefix}{variable}")).ok().filter(|value| !value.is_empty());
            if let Some((value, option)) =
                value.and_then(|value| Some((value, self.all().find(|option| option.name == name)?)))
            {
                let is_off = option.value != Some('=') && ["0", "no"].contains(&value.as_str());
                given.options.extend((!is_off).then_some((option.name, value)));
            }
        }
        self.check(&given).map(|()| given)
    }
}
