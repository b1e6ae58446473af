//! `--serve`, `--ready` and `--metric`.

#[macro_use]
mod common;

use std::fs;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use common::*;
use serde_json::{Value, json};

/// A place for builds of `testbins/server`, and the address that they serve on.
struct Site {
    dir: Scratch,
    client: PathBuf,
    address: String,
}

impl Site {
    fn new() -> Site {
        let dir = Scratch::new();
        let (client, address) = (dir.join("client"), dir.join("socket").display().to_string());
        let site = Site { dir, client, address };
        site.build("client", &[]);
        site
    }

    fn build(&self, name: &str, flags: &[&str]) -> PathBuf {
        let program = self.dir.join(name);
        command!["gcc", "-O2", testbin("server/server.c"), "-o", program].args(flags).ok();
        program
    }

    /// Adds the options that start `program` in `mode`.
    fn serve<'c>(&self, tool: &'c mut Command, program: &str, mode: &str) -> &'c mut Command {
        let kind = if self.address.starts_with('/') { "unix" } else { "tcp" };
        let words = format!("{program} serve {} '{}' {mode}", self.address, self.dir.join("the pids").display());
        tool.args(["--serve", &words, "--ready", &format!("{kind}:{}", self.address)])
    }

    /// Adds them, and the client as the load.
    fn load<'c>(&self, tool: &'c mut Command, mode: &str, arguments: &[&str]) -> &'c mut Command {
        self.serve(tool, "{}", mode).arg("--").arg(&self.client).args(["load", &self.address]).args(arguments)
    }

    /// How many processes the server has had, and how many of them are left.
    fn processes(&self) -> (usize, usize) {
        let pids = fs::read_to_string(self.dir.join("the pids")).unwrap_or_default();
        let is_ours = |pid: &&str| {
            let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            String::from_utf8_lossy(&words).contains(&self.address)
        };
        (pids.lines().count(), pids.lines().filter(is_ours).count())
    }

    #[track_caller]
    fn assert_is_stopped(&self) {
        assert!(matches!(self.processes(), (1.., 0)), "{:?}", self.processes());
    }
}

#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    assert!((0..6000).any(|_| holds() || (std::thread::sleep(Duration::from_millis(10)), false).1));
}

#[track_caller]
fn assert_fails(command: &mut Command, status: i32, messages: &[&str]) {
    let outcome = command.outcome();
    let is_named = messages.iter().all(|message| outcome.stderr.contains(message));
    assert!(outcome.status.code() == Some(status) && is_named, "{command:?}: {outcome}");
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The work differs a thousandfold, so that no load on the machine can turn the verdict.
#[test]
fn only_the_servers_work_under_load_counts_with_that_of_its_workers() {
    let site = Site::new();
    let slow = site.build("slow", &["-DROUNDS=10000000"]);
    let fast = site.build("fast", &["-DSTART_ROUNDS=40000000"]);
    for mode in ["", "daemon", "aloof"] {
        let mut tool = relayout!["compare", slow, fast, "--json", "--budget", "0"];
        let report = site.load(&mut tool, mode, &["3", "20000000"]).json();
        assert!(number(&report["speedup"]) > 4.0 && report["same_output"] == true, "{mode}: {report}");
        assert_eq!(report["warnings"].to_string().contains("SIGCHLD"), mode == "aloof", "{report}");
        site.assert_is_stopped();
        assert!(!Path::new(&site.address).exists());
    }
}

#[test]
fn a_client_is_under_test_if_only_it_holds_the_placeholder() {
    let site = Site::new();
    let server = site.build("server", &["-DROUNDS=20000000"]);
    let mut tool = relayout!["compare", site.client, site.client, "--json", "--budget", "0"];
    let report =
        site.serve(&mut tool, server.to_str().unwrap(), "").args(["--", "{}", "load", &site.address, "3"]).json();
    assert!(number(&report["before"]["cpu_seconds"]) < number(&report["before"]["wall_seconds"]) / 2.0, "{report}");
}

#[test]
fn a_failure_is_explained_and_leaves_no_server() {
    let site = Site::new();
    let compare = || relayout!["compare", site.client, site.client];
    assert_fails(site.load(&mut compare(), "crash", &["1"]), 1, &["loses its server", "SIGSEGV", "last words"]);
    assert_fails(site.serve(&mut compare(), "{}", "daemon").args(["--", "no-such-load"]), 1, &["run no-such-load"]);
    assert_fails(site.serve(&mut compare(), "no-such-server {}", "").args(["--", "true"]), 1, &["run no-such-server"]);
    assert_fails(site.serve(&mut compare(), "true {}", "").args(["--", "true"]), 1, &["loses its server"]);
    // This one has to be killed.
    assert_fails(
        site.load(compare().args(["--metric", "rate (.*)"]), "stubborn", &["1"]),
        1,
        &["no number", "checksum"],
    );
    site.assert_is_stopped();
}

#[test]
fn another_server_at_the_address_gets_no_load() {
    let site = Site::new();
    let _other = UnixListener::bind(&site.address).unwrap();
    assert_fails(site.load(&mut relayout!["compare", site.client, site.client], "", &["1"]), 1, &["already accepts"]);
    assert!(site.processes() == (0, 0) && Path::new(&site.address).exists());
}

#[test]
fn no_signal_leaves_a_server_behind() {
    for signal in [libc::SIGINT, libc::SIGKILL] {
        let site = Site::new();
        let mut tool = command!["env", "--default-signal", relayout_path(), "compare", site.client, site.client];
        let load = ["--", "sh", "-c", r#"while [ -S "$0" ]; do sleep 0.1; done"#, &site.address];
        let tool = site.serve(&mut tool, "{}", "daemon").args(load).env("TMPDIR", site.dir.folder("tmp"));
        let mut tool = tool.stdin(Stdio::null()).spawn().unwrap();
        wait_until(|| site.processes() == (3, 3));
        command!["sh", "-c", format!("kill -{signal} {}", tool.id())].ok();
        tool.wait().unwrap();
        if signal == libc::SIGKILL {
            wait_until(|| site.processes().1 == 0);
        }
        site.assert_is_stopped();
    }
}

#[test]
fn a_metric_takes_the_place_of_time_and_is_no_difference_in_the_output() {
    let dir = Scratch::new();
    let [low, high, broken] =
        [("low", "1,000", 0), ("high", "1,250", 0), ("broken", "none", 1)].map(|(name, rate, status)| {
            let source =
                format!(r#"int puts(char *); int main(void) {{ puts("rate 1\nrate {rate}"); return {status}; }}"#);
            fs::write(dir.join("rate.c"), source).unwrap();
            command!["gcc", "-w", dir.join("rate.c"), "-o", dir.join(name)].ok();
            dir.join(name)
        });
    let compare = |after: &Path, options: &[&str]| {
        let mut tool = relayout!["compare", low, after, "--metric", r"^rate (\S+)$"];
        tool.args(options).args(["--", "{}"]);
        tool
    };
    let report = compare(&high, &["--json", "--min-speedup", "1.2"]).json();
    assert_eq!([&report["before"]["metric"], &report["after"]["metric"]].map(number), [1000.0, 1250.0]);
    assert!(
        ["speedup", "speedup_low", "speedup_high"].iter().all(|field| (number(&report[field]) - 1.25).abs() < 1e-9)
    );
    assert_eq!(
        [&report["verdict"], &report["clock"], &report["same_output"]],
        [&json!("faster"), &json!("metric"), &json!(true)]
    );
    let text = compare(&high, &["--lower-is-better"]).ok();
    assert!(text.contains("25.0% slower") && text.contains("1,250"), "{text}");
    assert_eq!(compare(&low, &["--json"]).json()["verdict"], "no-difference");
    assert!(compare(&broken, &[]).ok().contains("the exit status differs"));
}

#[test]
fn a_daemon_is_trained_and_checked_and_its_new_code_serves() {
    let mut site = Site::new();
    site.address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let (server, fast) = (site.build("server", &[]), site.dir.join("fast"));
    let summary = site.load(&mut relayout!["optimize", server, "-o", fast, "--json"], "daemon", &["20"]).json();
    assert_eq!((&summary["checked"], &summary["command_runs"]), (&json!(true), &json!(3)), "{summary}");
    assert_eq!(summary["warnings"], json!([]));
    site.assert_is_stopped();
    assert_new_code_runs(&fast, |copy| command!["timeout", "60", copy, "serve", site.address, "/dev/null"]);
}

#[test]
fn a_function_that_crashes_the_server_is_found_though_the_load_passes() {
    let site = Site::new();
    let (server, fast) = (site.build("server", &["-DFRAGILE"]), site.dir.join("fast"));
    let summary = site.load(&mut relayout!["optimize", server, "-o", fast, "--json"], "", &["1"]).json();
    assert_eq!(summary["culprits"][0]["name"], "answer", "{summary}");
    assert!(summary["culprits"][0]["symptom"].as_str().unwrap().contains("loses its server"), "{summary}");
    site.assert_is_stopped();
}

#[test]
fn tuning_follows_the_metric() {
    let site = Site::new();
    let (server, fast) = (site.build("server", &[]), site.dir.join("fast"));
    let tune = |metric: &str| {
        let mut tool = relayout!["optimize", server, "-o", fast, "--json", "--tune", "1", "--metric", metric];
        site.load(&mut tool, "", &["5"]);
        tool
    };
    assert_fails(&mut tune("rate (.*)"), 1, &["no number"]);
    // No layout changes a checksum.
    let summary = tune("checksum (.*)").json();
    assert!(summary["tuning"]["variants_tried"] != 0 && summary["tuning"]["winner"].is_null(), "{summary}");
}

#[test]
fn wrong_usage_is_named() {
    for (options, message) in [
        (&["--serve", "{}"][..], "--ready"),
        (&["--ready", "tcp:1"], "--serve"),
        (&["--serve", "", "--ready", "unix:socket"], "empty"),
        (&["--serve", "'{}", "--ready", "unix:socket"], "quote"),
        (&["--serve", "server", "--ready", "unix:socket"], "the server would never run the binary"),
        (&["--serve", "{}", "--ready", "tcp:localhost:80"], "only a port"),
        (&["--serve", "{}", "--ready", "80"], "tcp:PORT or unix:PATH"),
        (&["--metric", "[0-9]+"], "a group"),
        (&["--metric", "(.)", "--wall"], "cannot be used"),
        (&["--lower-is-better"], "--metric"),
    ] {
        assert_fails(relayout!["compare", "before", "after"].args(options).args(["--", "true"]), 2, &[message]);
    }
}
