//! `relayout completions` and `relayout man`, both made from the definition of the command line.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;

use super::console::Console;

/// Print a script that completes relayout's arguments in a shell
#[derive(Args)]
#[command(after_help = "Examples:\n  relayout completions bash > ~/.local/share/bash-completion/completions/relayout")]
pub struct Completions {
    /// The shell to complete in
    shell: Shell,
}

/// Print the manual page
#[derive(Args)]
#[command(after_help = "Examples:\n  relayout man | man -l -\n  relayout man > ~/.local/share/man/man1/relayout.1")]
pub struct ManPage {}

pub fn completions(Completions { shell }: Completions, mut command: Command, console: &Console) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "relayout", &mut script);
    console.print(|out| out.write_all(&script))
}

/// One page for all commands, since a single file has no others to refer to.
pub fn write_page(command: Command, out: &mut dyn Write) -> io::Result<()> {
    let command = command.disable_help_subcommand(true);
    let man = Man::new(command.clone());
    man.render_title(out)?;
    man.render_name_section(out)?;
    man.render_synopsis_section(out)?;
    man.render_options_section(out)?;
    write_subcommands(&command, "", out)?;
    writeln!(out, ".SH EXIT STATUS\n0 for success, 1 for a failure, 2 for wrong usage.")?;
    man.render_version_section(out)
}

/// `outer` holds the words between `relayout` and their names.
fn write_subcommands(command: &Command, outer: &str, out: &mut dyn Write) -> io::Result<()> {
    for subcommand in command.get_subcommands() {
        let name = format!("{outer}{}", subcommand.get_name());
        let help = subcommand.clone().bin_name(format!("relayout {name}")).term_width(72).render_help().to_string();
        writeln!(out, ".SH {}\n.nf", name.to_uppercase())?;
        for line in help.lines() {
            writeln!(out, "\\&{}", line.replace('\\', "\\e").replace('-', "\\-"))?;
        }
        writeln!(out, ".fi")?;
        write_subcommands(subcommand, &format!("{name} "), out)?;
    }
    Ok(())
}
