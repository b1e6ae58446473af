//! `cargo relayout train` and `cargo relayout build`, which Cargo reaches through `cargo-relayout`.

use std::ffi::OsString;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, Subcommand, value_parser};
use relayout::{CargoBuild, CargoBuilt, CargoTrain, CommandTemplate};

use super::console::Console;
use super::options::Skips;
use super::release::{DebugOptions, MatchGate};
use super::text::count;
use super::{link, optimize};

pub const CARGO_NAME: &str = "cargo-relayout";

const EXAMPLES: &str = "\
Examples:
  cargo relayout train -- --bench input.txt
  cargo relayout build
  cargo relayout train --bin server -- scripts/load-test {}

`cargo relayout` and `relayout cargo` are the same. Both build for release, unless --profile is given.";

/// Train and optimize what Cargo builds
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct CargoArgs {
    #[command(subcommand)]
    step: CargoStep,
}

#[derive(Subcommand)]
enum CargoStep {
    /// Build, run the program, and keep its counts as NAME.profile beside Cargo.toml
    #[command(after_help = EXAMPLES, override_usage = "cargo relayout train [OPTIONS] [-- <ARGS>...]")]
    Train {
        #[command(flatten)]
        skip: Skips,
        /// Run the program once only
        #[arg(long)]
        no_check: bool,
        /// The program's arguments, or a whole command if it holds {} for the program
        #[arg(last = true, value_name = "ARGS")]
        words: Vec<OsString>,
        #[command(flatten)]
        options: CargoOptions,
    },
    /// Build, and optimize in place each program and library that has a profile
    #[command(after_help = EXAMPLES, override_usage = "cargo relayout build [OPTIONS]")]
    #[command(mut_arg("debug_file", |option| option.hide(true)))]
    Build {
        #[command(flatten)]
        gate: MatchGate,
        #[command(flatten)]
        debug: DebugOptions,
        #[command(flatten)]
        options: CargoOptions,
    },
}

/// The options that are passed on to `cargo build`, spelled out.
struct CargoOptions(Vec<OsString>);

/// Each with its short form, and the name of its value if it takes one.
const PASSED_ON: [(&str, Option<char>, Option<&str>); 21] = [
    ("package", Some('p'), Some("SPEC")),
    ("workspace", None, None),
    ("exclude", None, Some("SPEC")),
    ("bin", None, Some("NAME")),
    ("bins", None, None),
    ("lib", None, None),
    ("example", None, Some("NAME")),
    ("features", Some('F'), Some("FEATURES")),
    ("all-features", None, None),
    ("no-default-features", None, None),
    ("release", Some('r'), None),
    ("profile", None, Some("NAME")),
    ("target", None, Some("TRIPLE")),
    ("target-dir", None, Some("DIR")),
    ("manifest-path", None, Some("PATH")),
    ("config", None, Some("KEY=VALUE")),
    ("jobs", Some('j'), Some("N")),
    ("locked", None, None),
    ("offline", None, None),
    ("frozen", None, None),
    ("verbose", Some('v'), None),
];

impl Args for CargoOptions {
    fn augment_args(command: Command) -> Command {
        command.args(PASSED_ON.map(|(name, short, value)| {
            let option = Arg::new(name).long(name).short(short).help_heading("Options of `cargo build`");
            match value {
                Some(value) => option.value_name(value).value_parser(value_parser!(OsString)).action(ArgAction::Append),
                None => option.action(ArgAction::SetTrue),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for CargoOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut words = Vec::from_iter(matches.get_flag("quiet").then(|| "--quiet".into()));
        for (name, _, value) in PASSED_ON {
            let option = OsString::from(format!("--{name}"));
            if value.is_some() {
                let values = matches.get_many::<OsString>(name).into_iter().flatten();
                words.extend(values.flat_map(|value| [option.clone(), value.clone()]));
            } else if matches.get_flag(name) {
                words.push(option);
            }
        }
        Ok(Self(words))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

/// The command line for what `cargo-relayout` was given. Cargo puts the name of the subcommand first.
pub fn command_line(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut words = words.peekable();
    words.next_if(|first| first == "relayout");
    ["relayout", "cargo"].map(OsString::from).into_iter().chain(words).collect()
}

pub fn run(CargoArgs { step }: CargoArgs, console: &Console) -> Result<()> {
    match step {
        CargoStep::Train { skip, no_check, words, options } => {
            let as_arguments = |_| CommandTemplate::new([OsString::from("{}")].into_iter().chain(words.clone()));
            let mut job = CargoTrain::new(options.0, CommandTemplate::new(&words).or_else(as_arguments)?);
            (job.skip, job.checks, job.input) = (skip.patterns, !no_check, optimize::redirected_input());
            train(&job, console)
        }
        CargoStep::Build { gate, debug, options } => {
            let mut job = CargoBuild::new(options.0);
            (job.required_match, job.debug_files) = (gate.require_match, debug.into());
            build(&job, console)
        }
    }
}

fn train(job: &CargoTrain, console: &Console) -> Result<()> {
    let trained = job.run(&console.monitor);
    optimize::warn_of_pipe(console);
    let trained = trained?;
    optimize::warn(&trained.summary, console);
    console.tell(|out| {
        let (profile, functions) = (trained.profile.display(), count(trained.summary.functions_moved));
        writeln!(out, "Wrote {profile}, with counts for {functions} functions")?;
        trained.precautions.iter().try_for_each(|file| writeln!(out, "Builds also need {}", file.display()))?;
        writeln!(out, "Keep it with the sources, and run `cargo relayout build`")
    })
}

fn build(job: &CargoBuild, console: &Console) -> Result<()> {
    for CargoBuilt { path, profile, summary, .. } in job.run(&console.monitor)? {
        match summary {
            Some(summary) => link::tell_optimized(&path, &summary, console),
            None => console.note("not optimized", &format!("{}: there is no {}", path.display(), profile.display())),
        }
    }
    Ok(())
}
