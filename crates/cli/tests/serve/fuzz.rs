//! Requests that are damaged at random get an answer or a refusal, and never a failure.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::support::*;

fn sound_requests() -> [(&'static str, Value); 6] {
    let schema = json!({"type": "object", "required": ["a"], "$defs": {"b": {"type": "boolean"}},
        "properties": {"a": {"$ref": "#/$defs/b"}, "c": {"enum": ["x", 1]}}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": schema, "strict": true}}]);
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"},
        {"role": "assistant", "content": null, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "1"},
    ]);
    let sampling = json!({"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 2,
        "presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1, "stop": ["a"],
        "logit_bias": {"3": 1}, "stream": true, "stream_options": {"include_usage": true}});
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
    [
        (CHAT, json!({"messages": messages, "tools": tools, "tool_choice": "required"})),
        (
            CHAT,
            chat(json!({"response_format": format, "logprobs": true, "top_logprobs": 2,
            "chat_template_kwargs": {"enable_thinking": false}})),
        ),
        (
            COMPLETIONS,
            with(sampling, json!({"prompt": [[1, 2], "a"], "echo": true, "logprobs": 1})),
        ),
        (EMBEDDINGS, json!({"input": ["a", [1]], "dimensions": 32, "encoding_format": "base64"})),
        ("/tokenize", json!({"messages": messages, "prompt": "a", "model": "m"})),
        ("/detokenize", json!({"tokens": [1, 96]})),
    ]
}

/// The JSON pointers of all that a value holds.
fn places(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, child)| (at.to_string(), child)).collect()
        }
        _ => Vec::new(),
    };
    let within = |(key, child): (String, &Value)| {
        places(child).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(within).collect()
}

#[test]
fn no_damaged_request_fails_the_server() {
    let odd = json!([null, true, false, 0, 1, 3, -1, 0.5, 1e-40, 1e300, u64::MAX, u32::MAX, "", "\u{0}é",
        "<|im_end|>", "#", "string", [], [[]], [null], [""], {}, {"": {}}, {"999": 1}, {"$ref": "#"}]);
    let server = Server::tiny("--context 512");
    let (mut rng, sound) = (SmallRng::seed_from_u64(1), sound_requests());
    let mut answered = 0;
    for _ in 0..500 {
        let (route, mut request) = sound.choose(&mut rng).unwrap().clone();
        for _ in 0..rng.random_range(1..3) {
            let place = places(&request).choose(&mut rng).unwrap().clone();
            *request.pointer_mut(&place).unwrap() =
                odd.as_array().unwrap().choose(&mut rng).unwrap().clone();
        }
        request["max_tokens"] = rng.random_range(0..4).into();
        let mut body = request.to_string().into_bytes();
        if rng.random_ratio(1, 10) {
            let at = rng.random_range(0..body.len());
            body[at] = rng.random();
        }
        let response = Response::read(server.begin_post(route, &body));
        let (status, text) = (response.status, response.text());
        let is_sound = match status {
            200 => {
                !text.contains("server_error")
                    && (text.ends_with('}') || text.ends_with("[DONE]\n\n"))
            }
            _ => [400, 404].contains(&status) && text.starts_with("{\"error\":{\"message\":"),
        };
        assert!(is_sound, "{} gave {status} {text}", String::from_utf8_lossy(&body));
        answered += usize::from(status == 200);
    }
    assert!((50..450).contains(&answered), "{answered} were answered, so the damage tests little");
    server.wait_until_idle();
    assert!(!server.log().contains("panicked"), "{}", server.log());
}
