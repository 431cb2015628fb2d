//! The command and the Python package, installed and used as the README says.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{PROMPT, Release, check_answer};
use crate::needs::MODEL;
use crate::process::Run;

/// Installs the command from `source`, as `cargo install` names it, and asks it twice.
pub(super) fn command(release: &Release, source: &[&str]) -> Result<()> {
    let home = release.fresh_folder("installed")?;
    release.cargo(&home, "install --locked --root .").args(source).run()?;
    let headspan = |subcommand| {
        let mut command = release.tools.command(home.join("bin/headspan"));
        command.current_dir(&home).args([subcommand, "--model", MODEL]);
        command
    };

    let options = ["--raw", PROMPT, "--temperature", "0", "--max-tokens", "1"];
    check_answer(&headspan("generate").args(options).read()?)?;

    let mut server = headspan("serve").args(["--port", "0"]).stderr(Stdio::piped()).spawn()?;
    let answer = complete(&mut server);
    kill_process(Pid::from_child(&server), Signal::TERM)?;
    let status = server.wait()?;
    check_answer(&answer?)?;
    ensure!(status.success(), "SIGTERM did not end the server well ({status})");
    Ok(())
}

/// What a server that is starting says after the prompt.
fn complete(server: &mut Child) -> Result<String> {
    let log = BufReader::new(server.stderr.as_mut().context("the server has no log")?);
    let url = log.lines().map_while(Result::ok).find_map(|line| {
        eprintln!("{line}");
        Some(line.strip_prefix("listening on ")?.to_owned() + "/v1/completions")
    });
    let request = json!({"prompt": PROMPT, "temperature": 0, "max_tokens": 1});
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--noproxy", "*", "--max-time", "300"]);
    curl.args(["--header", "Content-Type: application/json", "--data", &request.to_string()]);
    let body = curl.arg(url.context("the server did not start")?).read()?;
    let reply: Value = serde_json::from_str(&body)?;
    let text = reply["choices"][0]["text"].as_str();
    Ok(text.with_context(|| format!("the server answered {body}"))?.to_owned())
}

/// Unlike `cargo xtask test`, this leaves it to pip to fetch the build tool and the dependencies.
pub(super) fn wheel(release: &Release) -> Result<()> {
    let home = release.fresh_folder("python")?;
    let mut create = release.tools.command(release.tools.program("python", "python"));
    create.args(["-m", "venv"]).arg(&home).run()?;
    let python = || release.prepare(release.tools.command(home.join("bin/python")), &release.clone);
    python().args(["-m", "pip", "install", "--quiet", "./crates/python"]).run()?;
    python().args(["-B", "-m", "unittest", "crates/python/tests/test_numpy.py"]).run()
}
