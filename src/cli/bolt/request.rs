//! Reading a command line in LLVM's manner: one or two dashes, and a value after `=` or in the next word.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use relayout::expand_response_files;
use relayout::profile::Format;

use super::table::{self, Meaning};

#[derive(Debug, Default, PartialEq)]
pub struct Request {
    pub files: Vec<PathBuf>,
    pub output: Option<PathBuf>,
    pub profiles: Vec<PathBuf>,
    pub save_yaml: Option<PathBuf>,
    pub instruments: bool,
    pub profile_file: Option<PathBuf>,
    pub appends_pid: bool,
    pub aggregates_only: bool,
    pub format: Option<Format>,
    pub skipped: Vec<String>,
    pub chosen: Vec<String>,
    pub threads: Option<NonZeroUsize>,
    pub has_no_output: bool,
    pub forbids_inlining: bool,
    pub wants_huge_pages: bool,
    pub forbids_huge_pages: bool,
    pub wants_help: bool,
    pub wants_version: bool,
}

impl Request {
    pub fn parse(words: Vec<OsString>) -> Result<Self> {
        let mut request = Self::default();
        let mut words = expand_response_files(words).into_iter();
        while let Some(word) = words.next() {
            match word.as_bytes() {
                [] => {}
                b"--" => request.files.extend(words.by_ref().map(PathBuf::from)),
                [b'-', b'-', option @ ..] | [b'-', option @ ..] => {
                    let mut parts = option.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
                    let name = parts.next().unwrap_or_default().to_string_lossy();
                    let (meaning, takes_value) =
                        table::look_up(&name).with_context(|| format!("unknown option -{name}"))?;
                    let mut value = parts.next().map(OsString::from);
                    if takes_value && value.is_none() {
                        value = Some(words.next().with_context(|| format!("-{name} needs a value"))?);
                    }
                    request
                        .take(meaning, &value.unwrap_or_default(), takes_value)
                        .with_context(|| format!("-{name}"))?;
                }
                _ => request.files.push(word.into()),
            }
        }
        Ok(request)
    }

    fn take(&mut self, meaning: Meaning, value: &OsStr, takes_value: bool) -> Result<()> {
        let text = value.to_string_lossy();
        let is_on = || match text.to_lowercase().as_str() {
            "" | "1" | "true" => Ok(true),
            "0" | "false" => Ok(false),
            _ => bail!("{text:?} is neither true nor false"),
        };
        match meaning {
            Meaning::Output => self.output = Some(value.into()),
            Meaning::Profile => self.profiles.extend((!value.is_empty()).then(|| value.into())),
            Meaning::SaveYaml => self.save_yaml = Some(value.into()),
            Meaning::Instrument => self.instruments = is_on()?,
            Meaning::ProfileFile => self.profile_file = Some(value.into()),
            Meaning::AppendPid => self.appends_pid = is_on()?,
            Meaning::AggregateOnly => self.aggregates_only = is_on()?,
            Meaning::ProfileFormat if text == "fdata" => self.format = Some(Format::Fdata),
            Meaning::ProfileFormat if text == "yaml" => self.format = Some(Format::Yaml),
            Meaning::ProfileFormat => bail!("{text:?} is neither fdata nor yaml"),
            Meaning::Functions { only, in_file, literal } => {
                let read = || fs::read_to_string(value).with_context(|| format!("cannot read {text}"));
                let (list, separator) = if in_file { (read()?, '\n') } else { (text.to_string(), ',') };
                let names = list.trim_start_matches('\u{feff}').split(separator).map(str::trim);
                let patterns = names.filter(|name| !name.is_empty());
                let patterns = patterns.map(|name| if literal { regex::escape(name) } else { name.into() });
                if only { &mut self.chosen } else { &mut self.skipped }.extend(patterns);
            }
            Meaning::Threads => self.threads = NonZeroUsize::new(text.parse()?),
            Meaning::NoThreads if is_on()? => self.threads = Some(NonZeroUsize::MIN),
            Meaning::NoOutput => self.has_no_output = is_on()?,
            Meaning::NoInlining => self.forbids_inlining |= takes_value || is_on()?,
            Meaning::HugePages => self.wants_huge_pages = is_on()?,
            Meaning::NoHugePages => self.forbids_huge_pages = is_on()?,
            Meaning::Help => self.wants_help = true,
            Meaning::Version => self.wants_version = true,
            Meaning::Refused(what) if takes_value || is_on().unwrap_or(true) => bail!("not supported: relayout {what}"),
            Meaning::Hint | Meaning::NoThreads | Meaning::Refused(_) => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Request> {
        Request::parse(line.split(' ').map(OsString::from).collect())
    }

    #[test]
    fn spellings_mean_the_same() {
        let expected = parse("in -o out -data=a=b -skip-funcs=f,g/1").unwrap();
        assert_eq!((&expected.profiles[0], &expected.skipped[1]), (&"a=b".into(), &"g/1".into()));
        for line in [
            "--o=out --data a=b --skip-funcs f -skip-funcs=g/1 in",
            "-b a=b  in -instrument=0 -o out -skip-funcs=f,g/1, -hot-text=false",
            "-reorder-blocks ext-tsp -split-functions=2 -icf in -v 1 -o out -b=a=b -skip-funcs f,g/1",
        ] {
            assert_eq!(parse(line).unwrap(), expected, "{line}");
        }
    }

    #[test]
    fn mistakes_name_the_option() {
        for (line, message) in [
            ("in -o", "-o needs a value"),
            ("in -frobnicate", "unknown option -frobnicate"),
            ("-instrument=maybe", "-instrument: \"maybe\" is neither true nor false"),
            ("--insert-retpolines", "-insert-retpolines: not supported: relayout adds no retpolines"),
        ] {
            assert_eq!(format!("{:#}", parse(line).unwrap_err()), message);
        }
    }
}
