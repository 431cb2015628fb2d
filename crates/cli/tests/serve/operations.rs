//! Metrics, cancellation, signals and failures.

use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::support::*;

#[test]
fn an_idle_server_outlives_the_timeout_and_counts_what_it_serves() {
    let server = Server::tiny("--ranks 2 --timeout 2");
    thread::sleep(Duration::from_secs(3));
    let request = json!({"prompt": vec![5; 200], "max_tokens": 4, "ignore_eos": true});
    let cached = [(); 2].map(|()| {
        let usage = &server.answer(COMPLETIONS, &request)["usage"];
        usage["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap()
    });
    assert!(cached[0] == 0.0 && cached[1] > 0.0, "{cached:?}");
    server.wait_until_idle();
    for (name, value) in [
        ("prompt_tokens_total", 400.0),
        ("generation_tokens_total", 8.0),
        ("request_success_total", 2.0),
        ("prefix_cache_queries_total", 400.0),
        ("prefix_cache_hits_total", cached[1]),
        ("num_preemptions_total", 0.0),
        ("time_to_first_token_seconds_count", 2.0),
        ("inter_token_latency_seconds_count", 6.0),
        ("e2e_request_latency_seconds_count", 2.0),
        ("request_queue_time_seconds_count", 2.0),
        ("cache_config_info", 1.0),
    ] {
        assert_eq!(server.metric(name), value, "{name}");
    }
    assert!(server.get("/metrics").text().contains("vllm:num_requests_waiting{model_name=\"m\"}"));
    assert_eq!(server.get("/v1/models").json()["data"][0], server.get("/v1/models/m").json());
}

#[test]
fn the_work_of_a_client_that_leaves_stops() {
    let server = Server::tiny("");
    for stream in [true, false] {
        let client =
            server.begin_post(CHAT, with(endless(), json!({"stream": stream})).to_string());
        wait_until("it runs", || server.metric("kv_cache_usage_perc") > 0.0);
        drop(client);
        server.wait_until_idle();
    }
    assert_eq!(server.metric("request_success_total"), 0.0);
    wait_until("both are logged", || server.log().matches(" 499 ").count() == 2);
}

#[test]
fn sigterm_finishes_the_running_requests_and_takes_no_more() {
    let mut server = Server::tiny("--ranks 2");
    let _idle = server.send("");
    let finishing = server.post(CHAT, &with(endless(), json!({"max_tokens": 100})));
    let mut lasting = server.post(CHAT, &endless());
    (0..2).for_each(|_| signal(server.process.id(), libc::SIGTERM));
    wait_until("the port is closed", || TcpStream::connect(&server.address).is_err());
    assert_eq!(joined(&finishing.chunks(), "/choices/0/finish_reason"), "length");
    assert_eq!(lasting.events().take(150).count(), 150);
    drop(lasting);
    assert!(server.exit_status().success(), "{}", server.log());
}

#[cfg(feature = "mpi")]
mod needs_mpi {
    use std::fs;
    use std::io::Read;
    use std::process::Command;

    use super::*;

    /// A server of two processes, and their ids.
    fn two_ranks(options: &str) -> (Server, [u32; 2]) {
        let model = tiny_model();
        let mut mpirun = Command::new("mpirun");
        mpirun.args(["--allow-run-as-root", "--oversubscribe", "-np", "2", "sh", "-c"]);
        mpirun.arg(r#"echo $$ > "$IDS/$OMPI_COMM_WORLD_RANK"; exec "$0" "$@""#).arg(HEADSPAN);
        mpirun.env("IDS", model.path());
        let server =
            Server::start(on_model(mpirun, model.path(), &format!("serve --port 0 {options}")));
        let id =
            |rank| fs::read_to_string(model.path().join(rank)).unwrap().trim().parse().unwrap();
        (server, ["0", "1"].map(id))
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn sigterm_to_every_rank_finishes_the_running_requests() {
        let (mut server, ranks) = two_ranks("");
        let running = server.post(CHAT, &with(endless(), json!({"max_tokens": 300})));
        ranks.into_iter().for_each(|rank| signal(rank, libc::SIGTERM));
        assert_eq!(joined(&running.chunks(), "/choices/0/finish_reason"), "length");
        assert!(server.exit_status().success(), "{}", server.log());
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn a_rank_that_stalls_or_dies_fails_every_client_and_the_server() {
        for fate in [libc::SIGSTOP, libc::SIGKILL] {
            let (mut server, ranks) = two_ranks("--timeout 3");
            let clients = [true, false].map(|stream| {
                let body = with(endless(), json!({"stream": stream})).to_string();
                let headers =
                    format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
                server.send(format!("POST {CHAT} HTTP/1.1\r\n{headers}\r\n\r\n{body}"))
            });
            wait_until("both run", || server.metric("num_requests_running") == 2.0);
            signal(ranks[1], fate);
            for mut client in clients {
                let mut bytes = Vec::new();
                client.read_to_end(&mut bytes).ok();
                // MPI ends rank 0's process too. A response that lacks its last chunk is an error
                // to any HTTP client, and so is none at all.
                let text = String::from_utf8_lossy(&bytes);
                let broke_off = !text.ends_with("\r\n0\r\n\r\n") && !text.contains("\"usage\"");
                assert!(broke_off || text.contains("server_error"), "{text}");
                assert!(!text.contains("\"finish_reason\":\""), "{text}");
            }
            assert!(!server.exit_status().success(), "{}", server.log());
        }
    }
}
