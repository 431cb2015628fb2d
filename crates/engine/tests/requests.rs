//! Requests on a real model: against `transformers`, and against themselves alone.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::time::Duration;

use headspan_engine::text::{Event, Options, Prompt, Reply, Speculation, Statistics};
use headspan_engine::{
    Activations, Engine, EngineOptions, Error, KvCache, SharedEngine, Strategy, Ticket,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../qwen3/tests/fixtures");

/// Of `qwen3-tied` in f16: 2 layers of 2 KV heads of 16, for keys and for values.
const TOKEN_BYTES: u64 = 2 * 2 * 16 * 2 * 2;

/// Longer than any test should take, so that a hang is a failure.
const PATIENCE: Duration = Duration::from_secs(120);

fn load(change: impl FnOnce(&mut EngineOptions)) -> Engine {
    let mut options = EngineOptions::default();
    options.launch.threads = Some(1);
    change(&mut options);
    Engine::load(format!("{FIXTURES}/qwen3-tied"), &options).unwrap().unwrap()
}

fn at_most(tokens: usize) -> Options {
    let mut options = Options::default();
    options.max_tokens = Some(tokens);
    options
}

fn document(topic: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| (topic + at * (topic + 1) + at / 40) % 101).collect()
}

fn replies(engine: &mut Engine, prompt: &[u32], options: &Options) -> Vec<Reply> {
    engine.generate(&[Prompt::Tokens(prompt.into())], options).unwrap().replies().unwrap()
}

struct Client {
    _ticket: Ticket,
    events: Receiver<Result<Event, Error>>,
}

fn submit(engine: &SharedEngine, prompt: &[u32], options: &Options) -> Result<Client, Error> {
    let (sender, events) = channel();
    let sink = move |event| drop(sender.send(event));
    Ok(Client { _ticket: engine.submit(&[Prompt::Tokens(prompt.into())], options, sink)?, events })
}

impl Client {
    fn next(&self) -> Option<Result<Event, Error>> {
        let event = self.events.recv_timeout(PATIENCE);
        assert!(!matches!(event, Err(std::sync::mpsc::RecvTimeoutError::Timeout)));
        event.ok()
    }

    /// By choice.
    fn replies(self) -> Vec<Reply> {
        let mut replies = Vec::new();
        while let Some(event) = self.next() {
            if let Event::Done { choice, reply, .. } = event.unwrap() {
                replies.push((choice, reply));
            }
        }
        replies.sort_by_key(|&(choice, _)| choice);
        replies.into_iter().map(|(_, reply)| reply).collect()
    }
}

/// The statistics once every order so far has been seen. No page may then be held.
fn settled(engine: &SharedEngine) -> Statistics {
    submit(engine, &[1], &at_most(0)).unwrap().replies();
    let statistics = engine.statistics();
    assert_eq!((statistics.waiting, statistics.running, statistics.held_pages), (0, 0, 0));
    statistics
}

#[track_caller]
fn assert_same(actual: &[Reply], expected: &[Reply], case: &str) {
    let bits =
        |reply: &Reply| format!("{:?}", (&reply.tokens, &reply.logprobs, &reply.prompt_logprobs));
    assert!(actual.iter().map(bits).eq(expected.iter().map(bits)), "{case}");
}

#[test]
fn penalties_log_probabilities_and_embeddings_equal_those_of_transformers() {
    #[derive(Deserialize)]
    struct Expected {
        prompt: Vec<u32>,
        replies: HashMap<String, Vec<u32>>,
        logprobs: Vec<f32>,
        top_ids: Vec<u32>,
        top_logprobs: Vec<f32>,
        embedding: Vec<f32>,
        short_embedding: Vec<f32>,
    }
    #[track_caller]
    fn assert_close(actual: Vec<f32>, expected: &[f32]) {
        assert_eq!(actual.len(), expected.len());
        assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-4), "{actual:?}");
    }

    let expected: Expected = serde_json::from_str(include_str!("fixtures/requests.json")).unwrap();
    assert_eq!(expected.replies.values().collect::<HashSet<_>>().len(), 5);
    let mut engine = load(|options| {
        (options.kv_cache, options.activations) = (KvCache::F32, Activations::F32);
        options.launch.ranks = Some(2);
    });
    let mut reply = |name: &str, change: fn(&mut Options)| {
        let mut options = at_most(40);
        change(&mut options);
        let reply = replies(&mut engine, &expected.prompt, &options).remove(0);
        assert_eq!(reply.tokens, expected.replies[name], "{name}");
        reply
    };
    reply("plain", |_| ());
    reply("presence 0.6", |options| options.sampling.presence_penalty = Some(0.6));
    reply("frequency 0.6", |options| options.sampling.frequency_penalty = Some(0.6));
    reply("bias 82=-2.5", |options| options.logit_bias = vec![(82, -2.5)]);
    // Neither the penalty nor the sharpest sampling shows in the log-probabilities.
    let scored = reply("repetition 1.3", |options| {
        options.sampling.repetition_penalty = Some(1.3);
        (options.sampling.temperature, options.sampling.top_k) = (Some(0.001), Some(1));
        (options.logprobs, options.prompt_logprobs) = (Some(3), Some(3));
    });
    let all = [scored.prompt_logprobs, scored.logprobs].concat();
    let top = all.iter().flat_map(|logprobs| &logprobs.top);
    assert_close(all.iter().map(|logprobs| logprobs.logprob).collect(), &expected.logprobs);
    assert_close(top.clone().map(|one| one.logprob).collect(), &expected.top_logprobs);
    assert!(top.map(|one| one.id).eq(expected.top_ids));

    let inputs = [document(0, 600), expected.prompt].map(Prompt::Tokens);
    for (dimensions, expected) in [(None, expected.embedding), (Some(12), expected.short_embedding)]
    {
        assert_close(engine.embed(&inputs, dimensions).unwrap().remove(1).vector, &expected);
    }
    assert!(engine.embed(&inputs, Some(33)).unwrap_err().to_string().contains("33 of 32"));
}

#[test]
fn a_cache_of_512_tokens_serves_two_requests_of_400_and_refuses_one_of_600() {
    let engine = load(|options| options.cache_memory = Some(512 * TOKEN_BYTES)).share(9).unwrap();
    let (prompts, options) = ([0, 1].map(|topic| document(topic, 100)), at_most(300));
    let clients = prompts.each_ref().map(|prompt| submit(&engine, prompt, &options).unwrap());
    for (prompt, reply) in [(600, 1), (100, 501)] {
        let refusal = submit(&engine, &document(2, prompt), &at_most(reply));
        assert!(matches!(refusal, Err(Error::CacheMemory { tokens: 600, .. })));
    }
    let mut cold = load(|_| ());
    for (client, prompt) in clients.into_iter().zip(&prompts) {
        assert_same(&client.replies(), &replies(&mut cold, prompt, &options), "");
    }
    assert_eq!(settled(&engine).pages, 4);
}

#[test]
fn a_full_queue_refuses_a_dropped_ticket_cancels_and_closing_tells_everyone() {
    let engine = load(|options| options.sequences = 1.try_into().unwrap()).share(1).unwrap();
    // This sink holds the scheduler's thread at each event, until the test reads it.
    let (sender, events) = sync_channel(0);
    let sink = move |event| drop(sender.send(event));
    let ticket = engine.submit(&[Prompt::Tokens(vec![1])], &Options::default(), sink).unwrap();
    events.recv_timeout(PATIENCE).unwrap().unwrap();
    let waiting = submit(&engine, &[2], &Options::default()).unwrap();
    assert!(matches!(submit(&engine, &[3], &at_most(1)), Err(Error::QueueFull { limit: 1 })));
    assert_eq!((engine.statistics().running, engine.statistics().waiting), (1, 1));

    drop(ticket);
    assert!(events.iter().count() <= 2, "only the step under way may still give events");
    assert!(matches!(waiting.next(), Some(Ok(Event::Token { .. }))));
    engine.clone().close().unwrap();
    assert!(matches!(waiting.events.iter().last(), Some(Err(Error::Ended))));
    assert!(!engine.is_running());
    assert!(matches!(submit(&engine, &[3], &at_most(1)), Err(Error::Ended)));
}

#[test]
fn a_prompt_cancelled_after_each_of_its_chunks_leaves_its_neighbour_alone() {
    let engine = load(|options| {
        (options.launch.ranks, options.split.strategy) = (Some(2), Strategy::Headwise);
        options.speculation = Speculation::Off;
    });
    let engine = engine.share(9).unwrap();
    let expected = replies(&mut load(|_| ()), &[1, 2], &at_most(8));
    for chunks in 1..=3 {
        // The neighbour's sink runs between steps. It submits the prompt, and later cancels it.
        let (shared, (sender, events), mut steps, mut client) =
            (engine.clone(), channel(), 0, None);
        let sink = move |event| {
            if steps == 0 {
                client = submit(&shared, &document(chunks, 3 * 128), &at_most(99)).ok();
            }
            client.take_if(|_| steps == chunks);
            steps += 1;
            drop(sender.send(event));
        };
        let ticket = engine.submit(&[Prompt::Tokens(vec![1, 2])], &at_most(8), sink).unwrap();
        assert_same(&Client { _ticket: ticket, events }.replies(), &expected, "");
        settled(&engine);
        let again = submit(&engine, &document(chunks, 500), &at_most(1)).unwrap().replies();
        assert_eq!(again[0].cached_tokens, chunks as usize * 128);
    }
}

/// Random arrivals, lengths, shared prefixes and cancellations, in a cache that is too small.
#[test]
fn every_reply_has_the_bits_of_its_request_alone_on_a_cold_engine() {
    let mut cold = load(|options| options.speculation = Speculation::Off);
    let mut totals = Statistics::default();
    for (seed, (ranks, strategy, draft)) in (0..).zip([
        (1, Strategy::Auto, None),
        (1, Strategy::Auto, Some("qwen3-tied")),
        (2, Strategy::Headwise, Some("llama")),
        (3, Strategy::Headwise, None),
        (2, Strategy::Data, None),
        (3, Strategy::Data, Some("qwen3-tied")),
        (2, Strategy::Sequence, None),
        (3, Strategy::Sequence, None),
    ]) {
        let engine = load(|options| {
            (options.launch.ranks, options.split.strategy) = (Some(ranks), strategy);
            options.cache_memory = Some(if draft.is_some() { 700 } else { 520 } * TOKEN_BYTES);
            options.draft_model = draft.map(|name| format!("{FIXTURES}/{name}").into());
        });
        let (engine, mut rng) = (engine.share(99).unwrap(), SmallRng::seed_from_u64(seed));
        let mut clients = Vec::<(Client, _, _)>::new();
        for _ in 0..12 {
            let shared = document(rng.random_range(0..2), rng.random_range(0..300));
            let prompt =
                [shared, document(rng.random_range(2..99), rng.random_range(1..30))].concat();
            let mut options = at_most(rng.random_range(1..90));
            (options.seed, options.choices) = (Some(rng.random()), Some(rng.random_range(1..3)));
            options.sampling.temperature = rng.random_bool(0.5).then_some(0.8);
            options.sampling.presence_penalty = rng.random_bool(0.3).then_some(0.5);
            options.logprobs = rng.random_bool(0.7).then_some(2);
            options.prompt_logprobs = rng.random_bool(0.2).then_some(1);
            let client = submit(&engine, &prompt, &options).unwrap();
            // Waiting for a first event spreads the arrivals over the steps.
            if rng.random_bool(0.4) {
                client.next().unwrap().unwrap();
            }
            clients.push((client, prompt, options));
            if rng.random_bool(0.2) {
                clients.remove(rng.random_range(0..clients.len()));
            }
        }
        for (client, prompt, options) in clients {
            let case = format!("{ranks} ranks, {strategy}, {draft:?}: {options:?}");
            assert_same(&client.replies(), &replies(&mut cold, &prompt, &options), &case);
        }
        let statistics = settled(&engine);
        totals.preemptions += statistics.preemptions;
        totals.cached_tokens += statistics.cached_tokens;
        totals.accepted_tokens += statistics.accepted_tokens;
        engine.close().unwrap();
    }
    assert!(totals.preemptions * totals.cached_tokens * totals.accepted_tokens > 0, "{totals:?}");
}
