//! A test program: a folder of sources under `testbins/`, with any settings in comments. See `docs/testing.md`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use walkdir::WalkDir;

use super::{Linking, Machine, Run, Toolchain, testbin};

const KEYS: &[&str] = &[
    "all-pinned",
    "flags",
    "libs",
    "sources",
    "driver",
    "needs",
    "skip",
    "moves",
    "stays",
    "refused",
    "check-by-running",
];

/// `NAME.arm.S` takes the place of `NAME.S` on AArch64.
const ARM_VARIANT: &str = "arm.S";

pub struct Case {
    pub name: String,
    sources: Vec<PathBuf>,
    settings: Vec<Setting>,
}

/// A line `//# KEY: VALUE`, `//# KEY if TOOLCHAINS: VALUE` or `//# needs TOOLCHAINS: WHY`.
struct Setting {
    key: String,
    condition: Option<String>,
    value: String,
}

impl Setting {
    fn parse(line: &str) -> Setting {
        let (head, value) = line.split_once(':').unwrap_or_else(|| panic!("no colon in the setting {line:?}"));
        let split = head.split_once(if head.starts_with("needs ") { " " } else { " if " });
        let (key, condition) = split.map_or((head, None), |(key, rest)| (key, Some(rest.into())));
        assert!(KEYS.contains(&key), "unknown setting {key:?}");
        let leaves_out = ["needs", "skip"].contains(&key);
        assert!(!leaves_out || (condition.is_some() && !value.trim().is_empty()), "{line:?} must say where and why");
        Setting { key: key.into(), condition, value: value.trim().into() }
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter().map(Result::unwrap);
    entries.filter(|entry| entry.file_type().is_file()).map(|entry| entry.path().to_owned()).collect()
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|extension| path.extension().is_some_and(|found| found == *extension))
}

fn library_name(source: &Path) -> Option<String> {
    let stem = source.file_stem()?.to_str()?;
    stem.starts_with("lib").then(|| format!("{stem}.so"))
}

impl Case {
    /// The case in `testbins/NAME`.
    pub fn named(name: &str) -> Case {
        let files = files_in(&testbin(name));
        let mut settings = Vec::new();
        for file in &files {
            let text = fs::read_to_string(file).unwrap();
            settings.extend(text.lines().filter_map(|line| line.strip_prefix("//# ")).map(Setting::parse));
        }
        let mut case = Case { name: name.into(), sources: files, settings };
        for other in case.words("sources", Toolchain::DEFAULT) {
            case.sources.extend(files_in(&testbin(&other)));
        }
        case.sources.retain(|file| has_extension(file, &["c", "cpp", "S", "rs"]));
        case.sources.retain(|file| !file.to_string_lossy().ends_with(&format!(".{ARM_VARIANT}")));
        case
    }

    /// The cases in the subfolders of `testbins/GROUP`.
    pub fn all_in(group: &str) -> Vec<Case> {
        let mut folders: Vec<_> = fs::read_dir(testbin(group)).unwrap().map(Result::unwrap).collect();
        folders.sort_by_key(fs::DirEntry::file_name);
        folders.iter().map(|folder| Case::named(&format!("{group}/{}", folder.file_name().display()))).collect()
    }

    /// Adds arguments for the compiler.
    pub fn with_flags(mut self, flags: &str) -> Case {
        self.settings.push(Setting::parse(&format!("flags: {flags}")));
        self
    }

    /// The words of every setting called `key` that applies to `toolchain`.
    pub fn words(&self, key: &str, toolchain: Toolchain) -> Vec<String> {
        let applies = |setting: &&Setting| {
            setting.key == key && setting.condition.as_ref().is_none_or(|pattern| toolchain.matches(pattern))
        };
        self.settings
            .iter()
            .filter(applies)
            .flat_map(|setting| setting.value.split_whitespace().map(String::from))
            .collect()
    }

    pub fn has(&self, key: &str, toolchain: Toolchain) -> bool {
        !self.words(key, toolchain).is_empty()
    }

    /// Whether the toolchain has all that the case declares it needs. A library needs a dynamic loader.
    pub fn suits(&self, toolchain: Toolchain) -> bool {
        let needs = self.settings.iter().filter(|setting| setting.key == "needs");
        needs.filter_map(|setting| setting.condition.as_ref()).all(|pattern| toolchain.matches(pattern))
            && !self.has("skip", toolchain)
            && (toolchain.linking == Linking::Dynamic || self.binaries().len() == 1)
    }

    /// The names of the files that `build` makes: each library, then `prog`.
    pub fn binaries(&self) -> Vec<String> {
        self.sources.iter().filter_map(|source| library_name(source)).chain(["prog".into()]).collect()
    }

    /// Builds into `folder`, which need not exist, and returns the path of the executable.
    pub fn build(&self, toolchain: Toolchain, folder: &Path) -> PathBuf {
        fs::create_dir_all(folder).unwrap();
        let program = folder.join("prog");
        if let Some(main) = self.sources.iter().find(|source| has_extension(source, &["rs"])) {
            self.rustc(toolchain).arg(main).arg("-o").arg(&program).ok();
            return program;
        }
        let flags = self.words("flags", toolchain);
        // Drivers reject `-static-pie` beside `-pie`, and take `-static -pie` to mean different things.
        let links_itself = flags.iter().any(|flag| flag == "-static" || flag == "-static-pie");
        let toolchain = if links_itself { Toolchain { linking: Linking::Static, ..toolchain } } else { toolchain };
        let mut link = self.driver(toolchain);
        link.args(&toolchain.pie_arguments()[..if links_itself { 1 } else { 2 }]).args(&flags);
        for source in &self.sources {
            let variant = Some(source.with_extension(ARM_VARIANT)).filter(|variant| variant.exists());
            let variant = variant.filter(|_| toolchain.machine == Machine::AArch64 && has_extension(source, &["S"]));
            let (name, source) = (library_name(source), variant.as_ref().unwrap_or(source));
            if let Some(name) = name {
                let mut library = self.driver(toolchain);
                library.args(&flags).args(["-fPIC", "-shared", &format!("-Wl,-soname,{name}")]);
                library.arg(source).arg("-o").arg(folder.join(name)).ok();
                link.arg("-L").arg(folder).arg("-Wl,-rpath,$ORIGIN");
            } else {
                link.arg(source);
            }
        }
        link.args(self.words("libs", toolchain)).arg("-o").arg(&program).ok();
        program
    }

    fn driver(&self, toolchain: Toolchain) -> Command {
        let cxx = self.sources.iter().any(|source| has_extension(source, &["cpp"]));
        let driver = self.words("driver", toolchain).pop().map(|driver| toolchain.counterpart(&driver));
        let mut command = command![driver.unwrap_or_else(|| toolchain.driver(cxx).into()), "-O2"];
        command.arg("-I").arg(testbin("include")).args(toolchain.linker_arguments());
        command.args(toolchain.runtime_arguments(cxx)).args(toolchain.protection_arguments());
        if toolchain.machine == Machine::AArch64 {
            command.arg("-L").arg(testbin("aarch64/support"));
        }
        command
    }

    fn rustc(&self, toolchain: Toolchain) -> Command {
        let mut command =
            command![toolchain.counterpart("rustc"), "--edition=2021", "-Copt-level=2", "-Ccodegen-units=1"];
        command.arg(format!("-Clinker={}", toolchain.driver(false)));
        command.arg(format!("-Crelocation-model={}", if toolchain.pie { "pie" } else { "static" }));
        let arguments = toolchain.linker_arguments().into_iter().chain(toolchain.runtime_arguments(false));
        command.args(arguments.map(|argument| format!("-Clink-arg={argument}")));
        if toolchain.linking == Linking::Static {
            command.arg("-Ctarget-feature=+crt-static");
        }
        command.args(self.words("flags", toolchain));
        command
    }
}
