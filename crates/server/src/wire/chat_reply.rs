//! Responses of `/v1/chat/completions`. A whole message is its stream's deltas added up, so the two
//! cannot differ.

use std::mem;

use headspan_engine::SharedEngine;
use headspan_engine::text::{Event, FinishReason, Logprobs, Options, Part, Reasoning, ReplyParser};
use serde::Serialize;
use serde_json::{Value, json};

use super::tools::Calls;
use super::{Envelope, Spelling, Usage, Writer, finish_reason, new_id};
use crate::Api;

pub(super) struct ChatWriter {
    engine: SharedEngine,
    envelope: Envelope,
    choices: Vec<Choice>,
    with_logprobs: bool,
}

#[derive(Clone)]
struct Choice {
    parser: ReplyParser,
    /// The calls that the model has begun, of which only the first `most_calls` are passed on.
    calls: usize,
    most_calls: usize,
    unsent: Delta,
    finish_reason: Option<&'static str>,
}

#[derive(Clone, Default)]
struct Delta {
    reasoning: String,
    content: String,
    calls: Vec<CallDelta>,
    logprobs: Vec<Logprobs>,
}

#[derive(Clone)]
struct CallDelta {
    index: usize,
    /// Only where the call begins, since clients join repeated names and ids.
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize)]
struct WireChoice {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<WireLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct WireLogprobs {
    content: Vec<WireToken>,
    refusal: (),
}

#[derive(Serialize)]
struct WireToken {
    #[serde(flatten)]
    spelling: Spelling,
    logprob: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<WireToken>>,
}

impl ChatWriter {
    pub(super) fn new(
        api: &Api,
        envelope: Envelope,
        options: &Options,
        reasoning: Reasoning,
        calls: &Calls,
    ) -> Self {
        let choice = Choice {
            parser: ReplyParser::new(reasoning, &calls.tools),
            calls: 0,
            most_calls: if calls.several { usize::MAX } else { 1 },
            unsent: Delta::default(),
            finish_reason: None,
        };
        let choices = vec![choice; options.choices.unwrap_or(1)];
        let with_logprobs = options.logprobs.is_some();
        Self { engine: api.engine.clone(), envelope, choices, with_logprobs }
    }

    /// All that a choice has not sent yet.
    fn take(&mut self, index: usize) -> WireChoice {
        let choice = &mut self.choices[index];
        let (mut delta, finish_reason) = (mem::take(&mut choice.unsent), choice.finish_reason);
        let token = |id, logprob, top_logprobs| WireToken {
            spelling: Spelling::of(id, &self.engine),
            logprob,
            top_logprobs,
        };
        let tokens = mem::take(&mut delta.logprobs).into_iter().map(|chosen| {
            let top = chosen.top.iter().map(|other| token(other.id, other.logprob, None));
            token(chosen.id, chosen.logprob, Some(top.collect()))
        });
        let logprobs = WireLogprobs { content: tokens.collect(), refusal: () };
        let said = delta.into_wire(self.envelope.streams);
        WireChoice { index, said, logprobs: self.with_logprobs.then_some(logprobs), finish_reason }
    }
}

impl Writer for ChatWriter {
    fn open(&mut self) -> Vec<String> {
        let opening = |index| {
            let said = Said::Delta(json!({"role": "assistant", "content": ""}));
            self.envelope.chunk(WireChoice { index, said, logprobs: None, finish_reason: None })
        };
        (0..self.choices.len()).map(opening).collect()
    }

    fn push(&mut self, event: Event) -> Vec<String> {
        let (index, ended) = match event {
            Event::Token { choice: index, text, logprobs, .. } => {
                let choice = &mut self.choices[index];
                choice.parser.push(&text).into_iter().for_each(|part| choice.add(part));
                choice.unsent.logprobs.extend(logprobs);
                (index, None)
            }
            Event::Done { choice: index, reply, .. } => {
                let choice = &mut self.choices[index];
                choice.parser.finish().into_iter().for_each(|part| choice.add(part));
                (index, Some(reply.finish_reason))
            }
            _ => return Vec::new(),
        };
        let mut sent = Vec::new();
        if self.envelope.streams && !self.choices[index].unsent.is_empty() {
            sent.push(self.take(index));
        }
        if let Some(reason) = ended {
            let choice = &mut self.choices[index];
            let called = choice.calls > 0 && reason != FinishReason::Length;
            choice.finish_reason = Some(if called { "tool_calls" } else { finish_reason(reason) });
            if self.envelope.streams {
                sent.push(self.take(index));
            }
        }
        sent.into_iter().map(|choice| self.envelope.chunk(choice)).collect()
    }

    fn finish(&mut self, usage: Usage) -> Option<String> {
        let choices: Vec<_> = (0..self.choices.len()).map(|index| self.take(index)).collect();
        self.envelope.finish(&choices, usage)
    }
}

impl Choice {
    fn add(&mut self, part: Part) {
        self.calls += usize::from(matches!(part, Part::Call(_)));
        let (unsent, index) = (&mut self.unsent, self.calls.saturating_sub(1));
        match part {
            Part::Reasoning(text) => unsent.reasoning += &text,
            Part::Content(text) => unsent.content += &text,
            _ if self.calls > self.most_calls => {}
            Part::Call(name) => {
                unsent.calls.push(CallDelta { index, name: Some(name), arguments: String::new() });
            }
            Part::Arguments(arguments) => match unsent.calls.last_mut() {
                Some(call) => call.arguments += &arguments,
                None => unsent.calls.push(CallDelta { index, name: None, arguments }),
            },
            _ => {}
        }
    }
}

impl Delta {
    fn is_empty(&self) -> bool {
        let no_text = self.reasoning.is_empty() && self.content.is_empty();
        no_text && self.calls.is_empty() && self.logprobs.is_empty()
    }

    fn into_wire(self, streams: bool) -> Said {
        let mut said = match streams {
            true => json!({}),
            false => json!({"role": "assistant", "content": null, "refusal": null}),
        };
        if !self.content.is_empty() || (!streams && self.calls.is_empty()) {
            said["content"] = self.content.into();
        }
        if !self.reasoning.is_empty() {
            // Clients read one name or the other.
            said["reasoning_content"] = self.reasoning.clone().into();
            said["reasoning"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            said["tool_calls"] =
                self.calls.into_iter().map(|call| call.into_wire(streams)).collect();
        }
        if streams { Said::Delta(said) } else { Said::Message(said) }
    }
}

impl CallDelta {
    fn into_wire(self, streams: bool) -> Value {
        let mut call = match self.name {
            Some(name) => {
                json!({"id": new_id("call_"), "type": "function", "function": {"name": name}})
            }
            None => json!({}),
        };
        call["function"]["arguments"] = self.arguments.into();
        if streams {
            call["index"] = self.index.into();
        }
        call
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALLS: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\":[7]}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";

    /// The calls in the deltas of a reply that comes in two pieces.
    fn streamed(cut: usize, most_calls: usize) -> Vec<Value> {
        let parser = ReplyParser::new(Reasoning::Closed, &[json!({})]);
        let unsent = Delta::default();
        let mut choice = Choice { parser, calls: 0, most_calls, unsent, finish_reason: None };
        let deltas = [&CALLS[..cut], &CALLS[cut..]].map(|piece| {
            choice.parser.push(piece).into_iter().for_each(|part| choice.add(part));
            json!(mem::take(&mut choice.unsent).into_wire(true))["delta"]["tool_calls"].take()
        });
        deltas.iter().filter_map(Value::as_array).flatten().cloned().collect()
    }

    #[test]
    fn each_call_has_its_index_and_one_id_wherever_the_reply_is_cut() {
        for cut in 0..CALLS.len() {
            let deltas = streamed(cut, usize::MAX);
            let joined = |index: usize, field| -> String {
                let own = deltas.iter().filter(|delta| delta["index"] == index);
                own.filter_map(|delta| delta.pointer(field)?.as_str()).collect()
            };
            assert_eq!(
                [0, 1].map(|call| joined(call, "/function/arguments")),
                ["{\"n\":[7]}", "{}"]
            );
            assert_eq!([0, 1].map(|call| joined(call, "/function/name")), ["f", "f"]);
            assert_eq!([0, 1].map(|call| joined(call, "/id").matches("call_").count()), [1, 1]);
            assert_ne!(joined(0, "/id"), joined(1, "/id"));
        }
    }

    #[test]
    fn without_parallel_calls_only_the_first_is_passed_on() {
        let [only] = &streamed(0, 1)[..] else { panic!("not one call") };
        assert_eq!(only["function"]["arguments"], "{\"n\":[7]}");
    }
}
