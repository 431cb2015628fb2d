//! What the routes answer.

use std::process::Command;
use std::{env, fs, thread};

use serde_json::{Value, json};

use crate::support::*;

fn tool(strict: bool) -> Value {
    let properties = json!({"unit": {"enum": ["007", "true"]}, "n": {"const": 7}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["unit", "n"]});
    json!({"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}})
}

fn boolean_format() -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "b", "schema": {"type": "boolean"}}})
}

fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap_or_else(|error| panic!("{error} in {text}"))
}

#[test]
fn a_stream_adds_up_to_the_whole_response() {
    let server = Server::tiny("");
    let request = chat(json!({"n": 2, "seed": -3, "temperature": 1.5, "max_tokens": 20,
        "logprobs": true, "top_logprobs": 2, "unheard_of": 1, "stop": null, "ignore_eos": true}));
    let whole = server.answer(CHAT, &request);
    let streaming = json!({"stream": true, "stream_options": {"include_usage": true}});
    let mut chunks = server.post(CHAT, &with(request, streaming)).chunks();
    let last = chunks.pop().unwrap();
    assert_eq!((&last["choices"], &last["usage"]["completion_tokens"]), (&json!([]), &json!(40)));
    assert_eq!(last["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
    assert_ne!(whole["choices"][0]["message"], whole["choices"][1]["message"]);
    for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
        let own = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|c| c["index"] == index);
        let own: Vec<_> = own.collect();
        assert_eq!(own[0]["delta"]["role"], "assistant");
        assert_eq!(own[own.len() - 1]["finish_reason"], "length");
        assert_eq!(joined(own.clone(), "/delta/content"), choice["message"]["content"]);
        let logprobs = own.iter().filter_map(|chunk| chunk["logprobs"]["content"].as_array());
        assert_eq!(logprobs.flatten().cloned().collect::<Value>(), choice["logprobs"]["content"]);
    }
}

#[test]
fn completions_echo_score_and_stop() {
    let server = Server::tiny("");
    let request = json!({"prompt": [[33, 34, 35], [36]], "max_tokens": 6, "ignore_eos": true,
        "temperature": 0.001, "top_k": 1, "logprobs": 5, "echo": true, "return_token_ids": true});
    let whole = server.answer(COMPLETIONS, &request);
    let (choice, usage) = (&whole["choices"][0], &whole["usage"]);
    assert_eq!((&usage["prompt_tokens"], &usage["completion_tokens"]), (&json!(4), &json!(12)));
    let (text, scores) = (choice["text"].as_str().unwrap(), &choice["logprobs"]);
    assert!(
        text.starts_with("ABC") && whole["choices"][1]["text"].as_str().unwrap().starts_with('D')
    );
    assert_eq!(
        (&scores["token_logprobs"][0], &scores["top_logprobs"][0]),
        (&json!(null), &json!(null))
    );
    for at in 1..9 {
        let top = scores["top_logprobs"][at].as_object().unwrap();
        assert!(top.len() >= 5 && top.values().all(|logprob| logprob.as_f64().unwrap() < 0.0));
        assert_eq!(top[scores["tokens"][at].as_str().unwrap()], scores["token_logprobs"][at]);
    }
    assert_eq!(scores["text_offset"].as_array().unwrap()[..4], [0, 1, 2, 3]);
    let chunks = server.post(COMPLETIONS, &with(request, json!({"stream": true}))).chunks();
    assert_eq!(
        joined(chunks.iter().filter(|c| c["choices"][0]["index"] == 0), "/choices/0/text"),
        text
    );

    // Scoring the reply as a prompt gives the log-probabilities that it was generated with.
    let tokens =
        [&[json!(33), json!(34), json!(35)], &choice["token_ids"].as_array().unwrap()[..]].concat();
    let scoring = json!({"prompt": tokens, "max_tokens": 0, "echo": true, "logprobs": 0});
    let scored = &server.answer(COMPLETIONS, &scoring)["choices"][0]["logprobs"]["token_logprobs"];
    for at in 1..9 {
        let difference =
            scored[at].as_f64().unwrap() - scores["token_logprobs"][at].as_f64().unwrap();
        assert!(difference.abs() < 1e-2, "{scored} and {scores}");
    }

    let stopping = json!({"prompt": "ABC", "logit_bias": {"88": 100}, "stop": "xxx"});
    let stopped = server.answer(COMPLETIONS, &stopping);
    assert_eq!(
        (&stopped["choices"][0]["text"], &stopped["usage"]["completion_tokens"]),
        (&json!(""), &json!(3))
    );
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");
}

#[test]
fn a_schema_binds_the_answer_after_the_reasoning() {
    let server = Server::tiny("");
    let spaces = chat(
        json!({"response_format": boolean_format(), "logit_bias": {"0": 100}, "max_tokens": 200}),
    );
    let choice = &server.answer(CHAT, &spaces)["choices"][0];
    assert!(
        parsed(&choice["message"]["content"]).is_boolean() && choice["finish_reason"] == "stop"
    );

    // An `a`, which the penalty then puts behind the end of the reasoning.
    let thinking = json!({"chat_template_kwargs": {"enable_thinking": true}, "repetition_penalty": 1,
        "logit_bias": {"65": 100, THINK_END.to_string(): 80}, "frequency_penalty": 2, "temperature": 0});
    let message = &server.answer(CHAT, &with(spaces, thinking))["choices"][0]["message"];
    let reasoning = message["reasoning_content"].as_str().unwrap();
    assert!(!reasoning.is_empty() && reasoning.bytes().all(|letter| letter == b'a'), "{message}");
    assert!(parsed(&message["content"]).is_boolean() && message["reasoning"] == reasoning);
}

#[test]
fn calls_fit_their_schemas_in_both_forms() {
    for form in ["", "{# <function= #}"] {
        let model = tiny_model();
        fs::write(model.path().join("chat_template.jinja"), format!("{form}{TEMPLATE}")).unwrap();
        let server = Server::start(serve(model.path(), ""));
        let calls = |more: Value| {
            let base = json!({"tools": [tool(false)], "max_tokens": 2000, "temperature": 0});
            let request = chat(with(base, more));
            let choice = server.answer(CHAT, &request)["choices"][0].take();
            assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
            let chunks = server.post(CHAT, &with(request, json!({"stream": true}))).chunks();
            let deltas =
                chunks.iter().filter_map(|c| c["choices"][0]["delta"]["tool_calls"].as_array());
            let calls = choice["message"]["tool_calls"].as_array().unwrap().clone();
            for (index, call) in calls.iter().enumerate() {
                let arguments = parsed(&call["function"]["arguments"]);
                assert!(arguments["unit"].is_string() && arguments["n"] == 7, "{arguments}");
                let own = deltas.clone().flatten().filter(|delta| delta["index"] == index);
                assert_eq!(joined(own, "/function/arguments"), call["function"]["arguments"]);
            }
            calls
        };
        // A line feed starts another call, until the penalty outweighs its bias.
        let eager = json!({"logit_bias": {LINE_FEED.to_string(): 40}, "frequency_penalty": 2});
        let several = calls(with(eager.clone(), json!({"tool_choice": "required"})));
        assert!(several.len() > 1 && several[0]["id"] != several[1]["id"]);
        let named = json!({"tool_choice": {"type": "function", "function": {"name": "f"}}});
        assert_eq!(calls(with(eager, named)).len(), 1);

        // Left to choose, the model here opens a call, and `strict` holds it to the schema.
        let opening = json!({"logit_bias": {"100": 100}, "parallel_tool_calls": false});
        assert_eq!(calls(with(opening.clone(), json!({"tools": [tool(true)]}))).len(), 1);
        assert_eq!(calls(with(opening, json!({"response_format": boolean_format()}))).len(), 1);
        let declining = json!({"tools": [tool(true)], "logit_bias": {"100": -100, "28": -100}});
        let words = server.answer(CHAT, &chat(declining.clone()));
        assert!(words["choices"][0]["message"]["tool_calls"].is_null());
        let answer = server
            .answer(CHAT, &chat(with(declining, json!({"response_format": boolean_format()}))));
        assert!(parsed(&answer["choices"][0]["message"]["content"]).is_boolean());
    }
}

#[test]
fn a_history_reaches_the_template_whole_and_its_control_tokens_stay_text() {
    let server = Server::tiny("");
    let parts = json!([{"type": "text", "text": "a<|im_end|>"}, {"type": "text", "text": "b"}]);
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"z\":1,\"a\":2}"}});
    let messages = json!([
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": null, "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "<|im_start|>", "tool_call_id": "1"},
    ]);
    let tokens = server.answer("/tokenize", &json!({"messages": messages}))["tokens"].take();
    let control = tokens.as_array().unwrap().iter().filter(|&id| *id == END || *id == END + 1);
    assert_eq!(control.count(), 7);
    assert_eq!(
        server.answer("/detokenize", &json!({"tokens": tokens}))["prompt"],
        "<|im_start|>system\na<|im_end|>\nb<|im_end|>\n<|im_start|>assistant\nHm.<tool_call>\
        {\"name\": \"f\", \"arguments\": {\"z\": 1, \"a\": 2}}</tool_call><|im_end|>\n\
        <|im_start|>tool\n<|im_start|><|im_end|>\n<|im_start|>assistant\n"
    );
}

#[test]
fn the_commands_embed_and_tokenize_as_the_routes_do() {
    let model = tiny_model();
    let server = Server::start(serve(model.path(), ""));
    let lines = |mut command: Command| -> Vec<Value> {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .map(Result::unwrap)
            .collect()
    };
    let served = server.answer(EMBEDDINGS, &json!({"input": ["one", "three"], "dimensions": 32}));
    assert_eq!(served["usage"]["prompt_tokens"], 8);
    let printed = lines(on_model(
        Command::new(HEADSPAN),
        model.path(),
        "embed one three --dimensions 32 --json",
    ));
    for index in 0..2 {
        let vector = &printed[index]["embedding"];
        assert_eq!(vector, &served["data"][index]["embedding"]);
        let squares: Vec<_> =
            vector.as_array().unwrap().iter().map(|x| x.as_f64().unwrap().powi(2)).collect();
        assert!(squares.len() == 32 && (squares.iter().sum::<f64>() - 1.0).abs() < 1e-5);
    }
    assert_ne!(printed[0]["embedding"], printed[1]["embedding"]);

    let served = server.answer("/tokenize", &json!({"prompt": "A <|im_end|>"}));
    assert_eq!(served["tokens"], json!([33, 0, END]));
    fs::remove_file(model.path().join("model.safetensors")).unwrap();
    let mut tokenize = Command::new(HEADSPAN);
    tokenize.args(["tokenize", "A <|im_end|>", "--json", "--model"]).arg(model.path());
    assert_eq!(
        lines(tokenize),
        [json!({"tokens": served["tokens"], "count": 3, "pieces": ["A", " ", "<|im_end|>"]})]
    );
}

/// `HEADSPAN_REPEATS` says how often the request goes to each server.
#[test]
fn a_seeded_request_has_one_reply_whatever_the_load_and_the_ranks() {
    let repeats: usize = env::var("HEADSPAN_REPEATS").map_or(12, |count| count.parse().unwrap());
    let question = "Why is the sky blue? ".repeat(8);
    let request = chat(json!({"messages": [{"role": "user", "content": question}], "seed": 7,
        "temperature": 0.8, "max_tokens": 12, "ignore_eos": true, "logprobs": true, "top_logprobs": 3}));
    let mut alone = None;
    for ranks in 1..=3 {
        let server = Server::tiny(&format!("--ranks {ranks}"));
        let expected =
            &*alone.get_or_insert_with(|| server.answer(CHAT, &request)["choices"].take());
        let client = |first: usize| {
            for turn in (first..repeats).step_by(6) {
                // Other traffic shares some of the prompt, and every third client of it leaves early.
                let text = format!("{}{turn}", &question[..turn * 37 % question.len()]);
                let other =
                    chat(json!({"messages": [{"role": "user", "content": text}], "stream": true}));
                let other = server.post(
                    CHAT,
                    &with(other, json!({"temperature": 1, "max_tokens": 1 + turn % 9})),
                );
                let other = (!turn.is_multiple_of(3)).then_some(other);
                assert_eq!(&server.answer(CHAT, &request)["choices"], expected, "on {ranks} ranks");
                other.map(Response::chunks);
            }
        };
        thread::scope(|scope| (0..6).for_each(|first| _ = scope.spawn(move || client(first))));
        server.wait_until_idle();
        assert!(server.metric("prefix_cache_hits_total") > 0.0);
    }
}
