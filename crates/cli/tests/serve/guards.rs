//! What the server refuses, and that it serves on afterwards.

use std::fs;
use std::io::Read;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_wrong_or_lacking_field_is_refused_by_name() {
    let server = Server::tiny("--context 256");
    let tool = json!({"type": "function", "function": {"name": "f"}});
    let image = json!({"type": "image_url", "image_url": {"url": format!("http://{}/health", server.address)}});
    let schema = |schema: Value| json!({"type": "json_schema", "json_schema": {"schema": schema}});
    for (fields, param) in [
        (json!({"messages": []}), "messages"),
        (json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (json!({"messages": [{"role": "king", "content": ""}]}), "messages[0].role"),
        (
            json!({"messages": [{"role": "user", "content": [image]}]}),
            "messages[0].content[0].type",
        ),
        (json!({"temperature": -1}), "temperature"),
        (json!({"top_p": "1"}), "top_p"),
        (json!({"max_tokens": -1}), "max_tokens"),
        (json!({"seed": 0.5}), "seed"),
        (json!({"n": 129}), "n"),
        (json!({"top_logprobs": 1}), "top_logprobs"),
        (json!({"top_logprobs": 21, "logprobs": true}), "top_logprobs"),
        (json!({"logit_bias": {"1": 101}}), "logit_bias"),
        (json!({"stop": vec!["a"; 33]}), "stop"),
        (json!({"stop": "a".repeat(257)}), "stop"),
        (json!({"tools": vec![&tool; 129]}), "tools"),
        (json!({"tools": [{"type": "custom"}]}), "tools[0].type"),
        (json!({"tools": [tool], "tool_choice": {"function": {"name": "g"}}}), "tool_choice"),
        (
            json!({"response_format": schema(json!({"title": "a".repeat(300_000)}))}),
            "response_format",
        ),
        (json!({"chat_template_kwargs": {"messages": []}}), "chat_template_kwargs"),
        (json!({"modalities": ["text", "audio"]}), "modalities"),
        (json!({"guided_regex": "a"}), "guided_regex"),
        (json!({"best_of": 2}), "best_of"),
    ] {
        assert_eq!(server.post(CHAT, &chat(fields)).refusal(400, param)["param"], param);
    }
    server.answer(
        CHAT,
        &chat(json!({"modalities": ["text"], "length_penalty": 1.0, "n": 1.0, "bad_words": []})),
    );

    let unique = schema(json!({"type": "array", "uniqueItems": true}));
    server.post(CHAT, &chat(json!({"response_format": unique}))).refusal(400, "uniqueItems");
    server.post(CHAT, &chat(json!({"model": "other"}))).refusal(404, "`other` does not exist");
    server.post(COMPLETIONS, &json!({"prompt": "a", "suffix": "b"})).refusal(400, "`suffix`");
    server.post(COMPLETIONS, &json!({"prompt": ["a", "b"], "n": 65})).refusal(400, "limit of 128");
    server.post(COMPLETIONS, &json!({"prompt": [101]})).refusal(400, "past the vocabulary");
    server.post(EMBEDDINGS, &json!({"input": []})).refusal(400, "empty");
    server.post("/detokenize", &json!({"tokens": [101]})).refusal(400, "past the vocabulary");
    let overflow = server.post(COMPLETIONS, &json!({"prompt": "a".repeat(257)}));
    let error = overflow
        .refusal(400, "prompt is too long: this model's maximum context length is 256 tokens");
    assert_eq!(error["code"], "context_length_exceeded");
    server.get(CHAT).refusal(405, "method");
    server.get("/v1/other").refusal(404, "no such route");
}

#[test]
fn a_body_must_be_json_within_limits() {
    let server = Server::tiny("");
    let form = server.begin(
        &format!("POST {CHAT}"),
        "Content-Type: text/plain\r\n",
        chat(json!({})).to_string(),
    );
    Response::read(form).refusal(415, "application/json");
    for (body, cause) in [
        (b"{\"a\": \xe9}".to_vec(), "not JSON"),
        (b"[]".to_vec(), "not a JSON object"),
        (b"[".repeat(100_000), "nested over 64"),
        (b"0,".repeat(2_100_000), "values"),
    ] {
        Response::read(server.begin_post(CHAT, body)).refusal(400, cause);
    }
    let head =
        format!("POST {CHAT} HTTP/1.1\r\nContent-Type: application/json\r\nConnection: close\r\n");
    Response::read(server.send(format!("{head}Content-Length: 16777217\r\n\r\n")))
        .refusal(413, "16 MiB");
    let unannounced =
        format!("{head}Transfer-Encoding: chunked\r\n\r\n1000001\r\n{}", " ".repeat(0x100_0001));
    Response::read(server.send(unannounced)).refusal(413, "16 MiB");
    assert_eq!(Response::read(server.send(format!("{head}A: {}", "a".repeat(70_000)))).status, 431);
    let marked = server.begin_post(CHAT, format!("\u{feff}{}", chat(json!({}))));
    assert_eq!(Response::read(marked).status, 200);
}

#[test]
fn the_key_guards_all_but_the_probes_and_no_log_has_it_or_a_prompt() {
    let model = tiny_model();
    let file = model.path().join("key.txt");
    fs::write(&file, "\u{feff}sesame\r\n").unwrap();
    let from_file = serve(model.path(), &format!("--api-key-file {}", file.display()));
    let mut from_variable = serve(model.path(), "");
    from_variable.env("HEADSPAN_API_KEY", "sesame").env("RUST_LOG", "headspan_server=trace");
    for command in [from_file, from_variable] {
        let server = Server::start(command);
        let ask = |authorization: &str, body: Value| {
            let headers =
                format!("Content-Type: application/json\r\nAuthorization: {authorization}\r\n");
            Response::read(server.begin("POST /v1/completions?private", &headers, body.to_string()))
        };
        for wrong in ["", "sesame", "Bearer sesam", "Bearer sesame!", "Basic sesame"] {
            ask(wrong, json!({"prompt": "private"})).refusal(401, "API key");
        }
        server.get("/v1/models").refusal(401, "API key");
        assert_eq!((server.get("/health").status, server.get("/metrics").status), (200, 200));
        ask("Bearer sesame", json!({"prompt": "a", "n": "private"})).refusal(400, "private");
        assert_eq!(ask("bearer sesame", json!({"prompt": "private"})).status, 200);
        wait_until("each request has a line", || {
            server.log().matches("POST /v1/completions ").count() == 7
        });
        let log = server.log();
        assert!(
            log.contains("prompt_tokens=7") && !log.contains("sesam") && !log.contains("private"),
            "{log}"
        );
    }
    let empty = serve(model.path(), "").env("HEADSPAN_API_KEY", "").output().unwrap();
    assert!(
        !empty.status.success()
            && String::from_utf8_lossy(&empty.stderr).contains("HEADSPAN_API_KEY")
    );
}

#[test]
fn by_default_it_listens_on_loopback_and_lets_in_no_web_page() {
    let preflight = |server: &Server, origin: &str| {
        let headers = format!("Origin: {origin}\r\nAccess-Control-Request-Method: POST\r\n");
        Response::read(server.begin(&format!("OPTIONS {CHAT}"), &headers, "")).headers
    };
    let closed = Server::tiny("");
    assert!(closed.address.starts_with("127.0.0.1:") && !closed.log().contains("anyone"));
    assert!(!preflight(&closed, "https://a.example").contains("access-control"));
    let open = Server::tiny("--allow-origin https://a.example/");
    assert!(preflight(&open, "https://a.example").contains("allow-origin: https://a.example\r"));
    assert!(!preflight(&open, "https://b.example").contains("allow-origin"));

    // The warning comes before the model is looked for, so this never serves.
    let wide = serve("no-such-model".as_ref(), "--host 0.0.0.0").output().unwrap();
    assert!(String::from_utf8_lossy(&wide.stderr).contains("warning: anyone who can reach"));
}

#[test]
fn a_full_queue_is_refused_at_once_and_the_probes_still_answer() {
    let server = Server::tiny("--max-queue 1");
    let busy = server.post(CHAT, &with(endless(), json!({"n": 128})));
    wait_until("replies wait", || server.metric("num_requests_waiting") > 0.0);
    let refused = server.post(CHAT, &chat(json!({})));
    assert!(refused.headers.contains("retry-after"));
    assert_eq!(refused.refusal(503, "")["code"], "queue_full");
    assert_eq!(server.get("/health").status, 200);
    drop(busy);
    server.wait_until_idle();
    server.answer(CHAT, &chat(json!({})));
}

#[test]
fn a_connection_too_many_is_refused_unless_it_is_a_probe() {
    let server = Server::tiny("--max-connections 2");
    let idle = [server.send(""), server.send("")];
    server.post(CHAT, &chat(json!({}))).refusal(503, "too many connections");
    assert_eq!(server.get("/health").status, 200);
    drop(idle);
    wait_until("there is room again", || server.get("/v1/models").status == 200);
}

#[test]
fn a_client_that_stops_sending_or_reading_is_dropped_and_holds_up_nobody() {
    let server = Server::tiny("--client-timeout 1");
    let mut no_headers = server.send("POST /v1/comp");
    let no_body = format!(
        "POST {CHAT} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{{"
    );
    let no_body = server.send(no_body);
    // Large chunks soon fill the connection's buffers.
    let _unread = server.post(CHAT, &with(endless(), json!({"n": 8, "top_logprobs": 20})));
    server.answer(CHAT, &chat(json!({})));
    Response::read(no_body).refusal(408, "did not arrive");
    no_headers.read_to_end(&mut Vec::new()).unwrap();
    wait_until("the stream is given up", || server.log().contains(" 499 "));
    server.wait_until_idle();
}

#[test]
#[cfg(target_os = "linux")]
fn words_that_were_tokenized_are_not_kept() {
    let server = Server::tiny("");
    let resident_after = |words: std::ops::Range<usize>| {
        for word in words {
            server.answer("/tokenize", &json!({"prompt": format!("{word:0250}")}));
        }
        let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        let kibibytes = status.split_once("RssAnon:").unwrap().1.split_whitespace().next();
        kibibytes.unwrap().parse::<usize>().unwrap() << 10
    };
    // Each would keep 8 kB.
    let (before, after) = (resident_after(0..200), resident_after(200..1400));
    assert!(after < before + (4 << 20), "it grew from {before} to {after} bytes");
}
