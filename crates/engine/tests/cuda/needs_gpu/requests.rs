//! The scheduler on a GPU, against the CPU.

use std::collections::BTreeMap;
use std::sync::mpsc::channel;

use headspan_engine::launch::{CommKind, DeviceKind};
use headspan_engine::text::{Event, Options, Prompt, Reply, Statistics};
use headspan_engine::{Activations, Engine, EngineOptions, KvCache, Strategy};

use super::model::folder;
use crate::error;

/// Of `qwen3-tied` in f32: 2 layers of 2 KV heads of 16, for keys and for values.
const TOKEN_BYTES: u64 = 2 * 2 * 16 * 2 * 4;

fn load(device: DeviceKind, change: impl FnOnce(&mut EngineOptions)) -> Engine {
    let mut options = EngineOptions::default();
    (options.launch.device, options.launch.comm) = (device, CommKind::Shm);
    (options.kv_cache, options.activations) = (KvCache::F32, Activations::F32);
    options.launch.threads = Some(1);
    change(&mut options);
    Engine::load(folder("qwen3-tied").to_str().unwrap(), &options).unwrap().unwrap()
}

/// Prompts repeat themselves, which gives speculation something to draft, and start alike.
fn prompt(len: u32) -> Prompt {
    Prompt::Tokens((0..len).map(|at| at % 7 * 13).collect())
}

/// The replies to requests that are all submitted at once, and that each want something else.
fn serve(engine: Engine) -> (Vec<Reply>, Statistics) {
    let engine = engine.share(9).unwrap();
    let submit = |request: u32| {
        let mut options = Options::default();
        (options.max_tokens, options.seed) = (Some(6 + 2 * request as usize), Some(1));
        options.sampling.temperature = Some(0.0);
        match request {
            0 => options.logprobs = Some(3),
            1 => options.prompt_logprobs = Some(2),
            2 => (options.sampling.temperature, options.choices) = (Some(0.8), Some(2)),
            3 => options.sampling.repetition_penalty = Some(1.3),
            _ => {}
        }
        let (sender, events) = channel();
        let sink = move |event| drop(sender.send(event));
        (engine.submit(&[prompt(9 + 8 * request)], &options, sink).unwrap(), events)
    };
    let mut replies = Vec::new();
    for (_ticket, events) in (0..5).map(submit).collect::<Vec<_>>() {
        let done = events.iter().filter_map(|event| match event.unwrap() {
            Event::Done { choice, reply, .. } => Some((choice, reply)),
            _ => None,
        });
        replies.extend(done.collect::<BTreeMap<_, _>>().into_values());
    }
    let statistics = engine.statistics();
    engine.close().unwrap();
    (replies, statistics)
}

fn assert_serves_as_the_cpu(change: impl FnOnce(&mut EngineOptions)) -> Statistics {
    let (expected, _) = serve(load(DeviceKind::Cpu, |_| ()));
    let (actual, statistics) = serve(load(DeviceKind::Cuda, change));
    assert_eq!((actual.len(), expected.len()), (6, 6));
    let logprobs = |reply: &Reply| -> Vec<f32> {
        let all = reply.prompt_logprobs.iter().chain(&reply.logprobs);
        all.flat_map(|it| it.top.iter().map(|top| top.logprob).chain([it.logprob])).collect()
    };
    for (actual, expected) in actual.iter().zip(&expected) {
        assert_eq!(actual.tokens, expected.tokens);
        assert!(error(&logprobs(actual), &logprobs(expected)) <= 1e-4);
    }
    statistics
}

#[test]
#[ignore = "needs a GPU"]
fn requests_share_steps_with_a_draft_model() {
    let draft = folder("qwen3-tied").to_str().unwrap().into();
    let statistics = assert_serves_as_the_cpu(|options| options.draft_model = Some(draft));
    assert!(statistics.accepted_tokens > 0, "{statistics:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn requests_take_turns_in_a_small_cache() {
    let statistics =
        assert_serves_as_the_cpu(|options| options.cache_memory = Some(1600 * TOKEN_BYTES));
    assert_eq!(statistics.pages, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn requests_run_on_several_ranks() {
    for strategy in [Strategy::Sequence, Strategy::Data] {
        assert_serves_as_the_cpu(|options| {
            (options.launch.ranks, options.split.strategy) = (Some(2), strategy);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn embeddings_equal_those_of_the_cpu() {
    let [actual, expected] = [DeviceKind::Cuda, DeviceKind::Cpu].map(|device| {
        let embeddings = load(device, |_| ()).embed(&[prompt(3), prompt(40)], None).unwrap();
        embeddings.into_iter().flat_map(|embedding| embedding.vector).collect::<Vec<_>>()
    });
    assert!(!actual.is_empty() && error(&actual, &expected) <= 1e-5);
}
