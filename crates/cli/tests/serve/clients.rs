//! OpenAI's own client, on a real model.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use headspan_engine::text::hub::Hub;

use crate::support::*;

#[test]
#[ignore = "needs SmolLM2, Python's openai in HEADSPAN_PYTHON, and HEADSPAN_OPENAI_SCHEMAS"]
fn needs_model_needs_openai_needs_api_schemas_the_python_client_can_do_everything() {
    let name = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let published = Hub::from_env().fetch(name, "main", &mut |_| ()).unwrap();
    // Its own template has neither tools nor reasoning, so a second server gives it one that has.
    let with_tools = tempfile::tempdir().unwrap();
    for file in fs::read_dir(&published).unwrap().map(Result::unwrap) {
        if file.file_name() != "chat_template.jinja" {
            symlink(file.path(), with_tools.path().join(file.file_name())).unwrap();
        }
    }
    fs::write(with_tools.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    let servers = [&*published, with_tools.path()].map(|model| {
        let mut command = serve(model, "--context 1024");
        command.env("HEADSPAN_API_KEY", "sesame");
        Server::start(command)
    });

    let mut python = Command::new(env::var_os("HEADSPAN_PYTHON").unwrap());
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/serve/openai_client.py"));
    python.args(servers.iter().map(|server| format!("http://{}/v1", server.address)));
    let output = python.env("no_proxy", "127.0.0.1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
