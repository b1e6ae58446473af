//! Reading a command line in LLVM's manner: one or two dashes, and a value after `=` or in the next word.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::table::{self, KnownOption, ListIn, NameSyntax, OptionKind};
use crate::run::arguments::expand_response_files;

#[derive(Debug, Default, PartialEq)]
pub struct BoltOptions {
    pub files: Vec<PathBuf>,
    pub output: Option<PathBuf>,
    pub profiles: Vec<PathBuf>,
    pub save_yaml: Option<PathBuf>,
    pub instruments: bool,
    pub profile_file: Option<PathBuf>,
    pub appends_pid: bool,
    pub aggregates_only: bool,
    pub wants_yaml: bool,
    pub skipped: Vec<String>,
    pub chosen: Vec<String>,
    pub threads: Option<NonZeroUsize>,
    pub hides_yaml: bool,
    pub forbids_inlining: bool,
    pub wants_huge_pages: bool,
    pub forbids_huge_pages: bool,
    pub wants_help: bool,
    pub wants_version: bool,
}

impl BoltOptions {
    pub fn parse(words: Vec<OsString>) -> Result<Self> {
        let mut options = Self::default();
        let mut words = expand_response_files(words).into_iter();
        while let Some(word) = words.next() {
            match word.as_bytes() {
                [] => {}
                b"--" => options.files.extend(words.by_ref().map(PathBuf::from)),
                [b'-', b'-', option @ ..] | [b'-', option @ ..] => {
                    let mut parts = option.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
                    let name = parts.next().unwrap_or_default().to_string_lossy();
                    let known = table::look_up(&name).with_context(|| format!("unknown option -{name}"))?;
                    let value = parts.next().map(OsString::from);
                    let value = value.or_else(|| if known.takes_value { words.next() } else { Some(OsString::new()) });
                    let value = value.with_context(|| match known.kind {
                        OptionKind::Hint => "the last option needs a value".to_owned(),
                        _ => format!("-{name} needs a value"),
                    })?;
                    options.take(known, &value).with_context(|| format!("-{name}"))?;
                }
                _ => options.files.push(word.into()),
            }
        }
        Ok(options)
    }

    fn take(&mut self, KnownOption { kind, takes_value }: KnownOption, value: &OsStr) -> Result<()> {
        let text = value.to_string_lossy();
        let is_on = || match text.to_lowercase().as_str() {
            "" | "1" | "true" => Ok(true),
            "0" | "false" => Ok(false),
            _ => bail!("{text:?} is neither true nor false"),
        };
        match kind {
            OptionKind::Output => self.output = Some(value.into()),
            OptionKind::Profile => self.profiles.extend((!value.is_empty()).then(|| value.into())),
            OptionKind::SaveYaml => self.save_yaml = Some(value.into()),
            OptionKind::Instrument => self.instruments = is_on()?,
            OptionKind::ProfileFile => self.profile_file = Some(value.into()),
            OptionKind::AppendPid => self.appends_pid = is_on()?,
            OptionKind::AggregateOnly => self.aggregates_only = is_on()?,
            OptionKind::ProfileFormat if text == "fdata" || text == "yaml" => self.wants_yaml = text == "yaml",
            OptionKind::ProfileFormat => bail!("{text:?} is neither fdata nor yaml"),
            OptionKind::Skip(source) => self.skipped.extend(patterns(value, source, NameSyntax::Patterns)?),
            OptionKind::Only(source, names) => self.chosen.extend(patterns(value, source, names)?),
            OptionKind::Threads => self.threads = NonZeroUsize::new(text.parse()?),
            OptionKind::NoThreads if is_on()? => self.threads = Some(NonZeroUsize::MIN),
            OptionKind::HideYaml => self.hides_yaml = is_on()?,
            OptionKind::NoInlining => self.forbids_inlining |= takes_value || is_on()?,
            OptionKind::HugePages => self.wants_huge_pages = is_on()?,
            OptionKind::NoHugePages => self.forbids_huge_pages = is_on()?,
            OptionKind::Help => self.wants_help = true,
            OptionKind::Version => self.wants_version = true,
            OptionKind::Refused(what) if takes_value || is_on().unwrap_or(true) => {
                bail!("not supported: relayout {what}")
            }
            OptionKind::Hint | OptionKind::NoThreads | OptionKind::Refused(_) => {}
        }
        Ok(())
    }
}

fn patterns(value: &OsStr, source: ListIn, names: NameSyntax) -> Result<Vec<String>> {
    let (list, separator) = match source {
        ListIn::Value => (value.to_string_lossy().into_owned(), ','),
        ListIn::File => (fs::read_to_string(value).with_context(|| format!("cannot read {}", value.display()))?, '\n'),
    };
    let items = list.trim_start_matches('\u{feff}').split(separator).map(str::trim).filter(|item| !item.is_empty());
    Ok(items.map(|item| if names == NameSyntax::Literal { regex::escape(item) } else { item.into() }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<BoltOptions> {
        BoltOptions::parse(line.split(' ').map(OsString::from).collect())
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
