//! Options as `getopt_long` reads them, with its abbreviations and its wording, which scripts have
//! come to rely on.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::error::{BAD_OPTION, SlurmError};
use crate::report::print_line;

/// A command's options, as words such as `t/time=`, `H/hold` and `exclusive?`: a letter if it has
/// one, the name, and `=` for a value or `?` for one that may be joined on.
#[derive(Clone, Copy)]
pub struct Syntax {
    pub command: &'static str,
    pub used: &'static [&'static str],
    /// Options that are accepted, and change nothing that Weir does.
    pub ignored: &'static [&'static str],
    /// Options that stop the command, because Weir cannot do what they ask.
    pub refused: &'static [&'static str],
    /// Whether the first operand is a program, to which all later arguments belong.
    pub stops_at_operand: bool,
}

/// One option of a [`Syntax`], as in `getopt_long`'s `struct option`.
#[derive(Clone, Copy)]
struct OptionSpec {
    letter: Option<char>,
    name: &'static str,
    argument: Argument,
}

#[derive(Clone, Copy, PartialEq)]
enum Argument {
    None,
    Required,
    /// The argument counts only if it is joined to the option, as in `--nice=5`.
    Optional,
}

impl OptionSpec {
    /// Reads a word such as `t/time=`.
    fn parse(word: &'static str) -> Self {
        let (letter, name) = match word.split_once('/') {
            Some((letter, name)) => (letter.chars().next(), name),
            None => (None, word),
        };
        let argument = match name.chars().last() {
            Some('=') => Argument::Required,
            Some('?') => Argument::Optional,
            _ => Argument::None,
        };
        Self {
            letter,
            name: name.trim_end_matches(['=', '?']),
            argument,
        }
    }
}

fn specs(lists: &'static [&'static str]) -> impl Iterator<Item = OptionSpec> + Clone {
    lists
        .iter()
        .flat_map(|list| list.split_ascii_whitespace())
        .map(OptionSpec::parse)
}

/// One use of an option, by its full name. An option with no argument has an empty value.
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

/// The options of a command line, a script or the environment, in the order given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub settings: Vec<Setting>,
    pub operands: Vec<OsString>,
}

impl Options {
    /// The name and value of the last of these options that was given, which overrides the others.
    pub fn last_of(&self, names: &[&str]) -> Option<(&'static str, &str)> {
        let last = self
            .settings
            .iter()
            .rfind(|setting| names.contains(&setting.name))?;
        Some((last.name, &last.text))
    }

    pub fn bytes(&self, name: &str) -> Option<&OsStr> {
        let last = self.settings.iter().rfind(|setting| setting.name == name)?;
        Some(&last.bytes)
    }

    /// The value of every use of an option.
    pub fn all<'a>(&'a self, name: &str) -> Vec<&'a str> {
        let uses = self.settings.iter().filter(|setting| setting.name == name);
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

    pub fn operand_texts(&self) -> Vec<String> {
        self.operands
            .iter()
            .map(|operand| operand.to_string_lossy().into())
            .collect()
    }

    /// Adds options that take precedence over these. The operands become those of `later`.
    pub fn overridden_by(mut self, later: Self) -> Self {
        self.settings.extend(later.settings);
        self.operands = later.operands;
        self
    }
}

impl Syntax {
    fn all(&self) -> impl Iterator<Item = OptionSpec> + Clone {
        specs(self.used)
            .chain(specs(self.ignored))
            .chain(specs(self.refused))
            .chain(specs(&["V/version help usage"]))
    }

    pub fn parse(&self, arguments: Vec<OsString>) -> Result<Options, SlurmError> {
        let mut options = Options::default();
        let mut arguments = arguments.into_iter();
        while let Some(argument) = arguments.next() {
            match argument.as_bytes() {
                b"--" => break,
                [b'-', b'-', word @ ..] => {
                    let setting = self.parse_long(word, &mut arguments)?;
                    options.settings.push(setting);
                }
                [b'-', _, ..] => {
                    let settings = self.parse_short(&argument, &mut arguments)?;
                    options.settings.extend(settings);
                }
                _ => {
                    options.operands.push(argument);
                    if self.stops_at_operand {
                        break;
                    }
                }
            }
        }
        options.operands.extend(arguments);
        self.check(&options)?;
        Ok(options)
    }

    /// Reads a word of short options, such as `-HJname`.
    fn parse_short(
        &self,
        word: &OsStr,
        later: &mut impl Iterator<Item = OsString>,
    ) -> Result<Vec<Setting>, SlurmError> {
        let mut settings = Vec::new();
        // Every known letter is one byte, so up to the value an offset in the text is the same in
        // the bytes.
        for (at, letter) in word.to_string_lossy().char_indices().skip(1) {
            let Some(option) = self.all().find(|option| option.letter == Some(letter)) else {
                return Err(self.usage_error(format!("invalid option -- '{letter}'")));
            };
            if option.argument == Argument::None {
                settings.push(Setting::new(option.name, ""));
                continue;
            }
            let joined = OsStr::from_bytes(&word.as_bytes()[at + 1..]);
            let value = if joined.is_empty() && option.argument == Argument::Required {
                let missing =
                    || self.usage_error(format!("option requires an argument -- '{letter}'"));
                later.next().ok_or_else(missing)?
            } else {
                joined.into()
            };
            settings.push(Setting::new(option.name, value));
            break;
        }
        Ok(settings)
    }

    /// Reads `name` or `name=value`. The name may be shortened to any prefix that only one option
    /// has.
    fn parse_long(
        &self,
        word: &[u8],
        later: &mut impl Iterator<Item = OsString>,
    ) -> Result<Setting, SlurmError> {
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
        let OptionSpec { name, argument, .. } = match matches[..] {
            [] => return Err(self.usage_error(format!("unrecognized option '--{text}'"))),
            [first, ..] if first.name == start || matches.len() == 1 => first,
            _ => {
                let names: String = matches
                    .iter()
                    .map(|option| format!(" '--{}'", option.name))
                    .collect();
                return Err(self.usage_error(format!(
                    "option '--{text}' is ambiguous; possibilities:{names}"
                )));
            }
        };
        match (argument, joined) {
            (Argument::None, Some(_)) => {
                Err(self.usage_error(format!("option '--{name}' doesn't allow an argument")))
            }
            (Argument::Required, None) => match later.next() {
                Some(bytes) => Ok(Setting::new(name, bytes)),
                None => Err(self.usage_error(format!("option '--{name}' requires an argument"))),
            },
            _ => Ok(Setting::new(name, joined.unwrap_or_default())),
        }
    }

    fn usage_error(&self, cause: String) -> SlurmError {
        let error = SlurmError::info(cause);
        let command = self.command;
        if command == "sacct" {
            return error;
        }
        // The commands that stop at an operand are sbatch, salloc and srun.
        let code = if self.stops_at_operand { BAD_OPTION } else { 1 };
        error
            .and_plain(format!("Try \"{command} --help\" for more information"))
            .with_code(code)
    }

    /// Ends the command if it was asked for its version or its help, or has a refused option.
    fn check(&self, options: &Options) -> Result<(), SlurmError> {
        if options.has("version") {
            print_line(&format!("slurm {}", crate::VERSION))?;
            return Err(SlurmError::silent(0));
        }
        if options.has("help") || options.has("usage") {
            self.print_help()?;
            return Err(SlurmError::silent(0));
        }
        match specs(self.refused).find(|option| options.has(option.name)) {
            Some(option) => Err(SlurmError::unsupported(&format!("--{}", option.name))),
            None => Ok(()),
        }
    }

    fn print_help(&self) -> std::io::Result<()> {
        let command = self.command;
        print_line(&format!("Weir's {command} takes these of Slurm's options:"))?;
        for option in specs(self.used) {
            let short = option
                .letter
                .map_or(String::new(), |letter| format!("-{letter},"));
            let value = match option.argument {
                Argument::None => "",
                Argument::Required => "=VALUE",
                Argument::Optional => "[=VALUE]",
            };
            print_line(&format!("  {short:4}--{}{value}", option.name))?;
        }
        Ok(())
    }

    /// Reads the options that environment variables set. `variables` has words such as
    /// `TIMELIMIT:time`, which pair a variable's name after `prefix` with an option.
    pub fn environment(&self, prefix: &str, variables: &str) -> Result<Options, SlurmError> {
        let mut options = Options::default();
        let pairs = variables
            .split_ascii_whitespace()
            .filter_map(|word| word.split_once(':'));
        for (variable, name) in pairs {
            let value =
                std::env::var_os(format!("{prefix}{variable}")).filter(|value| !value.is_empty());
            let option = self.all().find(|option| option.name == name);
            let (Some(value), Some(option)) = (value, option) else {
                continue;
            };
            let is_off = option.argument != Argument::Required && (value == "0" || value == "no");
            if !is_off {
                options.settings.push(Setting::new(option.name, value));
            }
        }
        self.check(&options)?;
        Ok(options)
    }
}
