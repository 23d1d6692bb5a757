//! Options as `getopt_long` reads them, with its abbreviations and its wording, which scripts have come to rely on.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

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
    lists
        .iter()
        .flat_map(|list| list.split_ascii_whitespace())
        .map(|word| {
            let (letter, name) = word
                .split_once('/')
                .map_or((None, word), |(letter, name)| (letter.chars().next(), name));
            Known {
                letter,
                name: name.trim_end_matches(['=', '?']),
                value: name.chars().last().filter(|last| "=?".contains(*last)),
            }
        })
}

/// One use of an option, by its full name. One with no value has an empty one.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub name: &'static str,
    /// The value as it was given. A path or a command may have any bytes.
    pub bytes: OsString,
    /// The value for parsing and showing, where what is not UTF-8 has been replaced.
    pub text: String,
}

impl Setting {
    pub fn new(name: &'static str, value: impl Into<OsString>) -> Self {
        let bytes = value.into();
        Self {
            name,
            text: bytes.to_string_lossy().into(),
            bytes,
        }
    }
}

/// Options in the order given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Given {
    pub options: Vec<Setting>,
    pub operands: Vec<OsString>,
}

impl Given {
    /// The last of these that was given, which overrides the others.
    pub fn last_of(&self, names: &[&str]) -> Option<(&'static str, &str)> {
        let last = self
            .options
            .iter()
            .rfind(|setting| names.contains(&setting.name))?;
        Some((last.name, &last.text))
    }

    pub fn bytes(&self, name: &str) -> Option<&OsStr> {
        let last = self.options.iter().rfind(|setting| setting.name == name)?;
        Some(&last.bytes)
    }

    /// The value of every use of an option.
    pub fn all<'a>(&'a self, name: &str) -> Vec<&'a str> {
        let uses = self.options.iter().filter(|setting| setting.name == name);
        uses.map(|setting| setting.text.as_str()).collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.last_of(&[name]).map(|(_, value)| value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Every item of every use of an option that takes a list.
    pub fn list(&self, wanted: &str) -> Vec<&str> {
        self.all(wanted)
            .into_iter()
            .flat_map(|value| value.split(','))
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .collect()
    }

    pub fn words(&self) -> Vec<String> {
        self.operands
            .iter()
            .map(|operand| operand.to_string_lossy().into())
            .collect()
    }

    /// `later` overrides this.
    pub fn then(mut self, later: Self) -> Self {
        self.options.extend(later.options);
        Self {
            operands: later.operands,
            ..self
        }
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
            if let Some(long) = argument.as_bytes().strip_prefix(b"--") {
                given.options.push(self.long(long, &mut arguments)?);
                continue;
            }
            // Every known letter is one byte, so up to the value a place in the text is the same in the bytes.
            for (at, letter) in text.char_indices().skip(1) {
                let option = self.all().find(|option| option.letter == Some(letter));
                let Known { name, value, .. } =
                    option.ok_or_else(|| self.misuse(format!("invalid option -- '{letter}'")))?;
                let rest = OsStr::from_bytes(&argument.as_bytes()[at + 1..]);
                let bytes = match value {
                    None => OsString::new(),
                    Some('=') if rest.is_empty() => arguments.next().ok_or_else(|| {
                        self.misuse(format!("option requires an argument -- '{letter}'"))
                    })?,
                    Some(_) => rest.into(),
                };
                given.options.push(Setting::new(name, bytes));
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
        word: &[u8],
        later: &mut impl Iterator<Item = OsString>,
    ) -> Result<Setting, Fault> {
        let text = String::from_utf8_lossy(word);
        let start = text.split('=').next().unwrap_or_default();
        let joined = word
            .splitn(2, |&byte| byte == b'=')
            .nth(1)
            .map(OsStr::from_bytes);
        let mut matches: Vec<_> = self
            .all()
            .filter(|option| option.name.starts_with(start))
            .collect();
        matches.sort_by_key(|option| option.name);
        let Known { name, value, .. } = match matches[..] {
            [] => return Err(self.misuse(format!("unrecognized option '--{text}'"))),
            [first, ..] if first.name == start || matches.len() == 1 => first,
            _ => {
                let names: String = matches
                    .iter()
                    .map(|option| format!(" '--{}'", option.name))
                    .collect();
                return Err(self.misuse(format!(
                    "option '--{text}' is ambiguous; possibilities:{names}"
                )));
            }
        };
        match (value, joined) {
            (None, Some(_)) => {
                Err(self.misuse(format!("option '--{name}' doesn't allow an argument")))
            }
            (Some('='), None) => match later.next() {
                Some(bytes) => Ok(Setting::new(name, bytes)),
                None => Err(self.misuse(format!("option '--{name}' requires an argument"))),
            },
            _ => Ok(Setting::new(name, joined.unwrap_or_default())),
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
            say(&format!(
                "Weir's {} takes these of Slurm's options:",
                self.command
            ))?;
            for Known {
                letter,
                name,
                value,
            } in known(self.used)
            {
                let value =
                    value.map_or("", |value| if value == '=' { "=VALUE" } else { "[=VALUE]" });
                say(&format!(
                    "  {:4}--{name}{value}",
                    letter.map_or(String::new(), |letter| format!("-{letter},"))
                ))?;
            }
            return Err(Fault::silent(0));
        }
        known(self.refused)
            .find(|option| given.has(option.name))
            .map_or(Ok(()), |option| {
                Err(Fault::unsupported(&format!("--{}", option.name)))
            })
    }

    /// The options that variables set. `variables` has words such as `TIMELIMIT:time`.
    pub fn environment(&self, prefix: &str, variables: &str) -> Result<Given, Fault> {
        let mut given = Given::default();
        for (variable, name) in variables
            .split_ascii_whitespace()
            .filter_map(|word| word.split_once(':'))
        {
            let value =
                std::env::var_os(format!("{prefix}{variable}")).filter(|value| !value.is_empty());
            let option = self.all().find(|option| option.name == name);
            let (Some(value), Some(option)) = (value, option) else {
                continue;
            };
            let is_off = option.value != Some('=') && (value == "0" || value == "no");
            if !is_off {
                given.options.push(Setting::new(option.name, value));
            }
        }
        self.check(&given).map(|()| given)
    }
}
