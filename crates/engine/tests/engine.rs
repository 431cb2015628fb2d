//! The handle, as a program uses it.

use std::num::NonZeroUsize;
use std::thread;
use std::time::Duration;

use headspan_engine::text::{Options, Prompt};
use headspan_engine::{Activations, Engine, EngineError, EngineOptions, Job, KvCache, Strategy};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../qwen3/tests/fixtures/qwen3-tied");

fn on_ranks(ranks: usize) -> EngineOptions {
    let mut options = EngineOptions::default();
    (options.launch.ranks, options.launch.threads) = (Some(ranks), Some(1));
    (options.kv_cache, options.activations) = (KvCache::F32, Activations::F32);
    options
}

fn load(options: &EngineOptions) -> Engine {
    Engine::load(MODEL, options).unwrap().unwrap()
}

fn replies(engine: &mut Engine) -> Vec<Vec<u32>> {
    let prompts: Vec<_> = (1..6).map(|len| Prompt::Tokens((0..3 * len).collect())).collect();
    let mut options = Options::default();
    options.max_tokens = Some(6);
    let replies = engine.generate(&prompts, &options).unwrap().replies().unwrap();
    replies.into_iter().map(|reply| reply.tokens).collect()
}

#[test]
fn an_engine_moves_to_another_thread_and_survives_errors_and_cancelling() {
    let mut engine = load(&on_ranks(3));
    let expected = replies(&mut engine);
    let use_it = move || {
        assert!(engine.generate(&[Prompt::Tokens(vec![101])], &Options::default()).is_err());
        let endless = engine.generate(&[Prompt::Tokens(vec![1])], &Options::default());
        assert_eq!(endless.unwrap().take(3).count(), 3);
        let failed = engine.logits(&[1, 2, 3], None, |_| Err(EngineError::TooShort(7)));
        assert!(matches!(failed, Err(EngineError::TooShort(7))));
        assert_eq!(replies(&mut engine), expected);
        engine.close().unwrap();
    };
    thread::spawn(use_it).join().unwrap();
}

#[test]
fn prompts_beyond_the_sequences_wait_their_turn() {
    let expected = replies(&mut load(&on_ranks(1)));
    for strategy in [Strategy::Headwise, Strategy::Sequence, Strategy::Data] {
        let mut options = on_ranks(2);
        (options.split.strategy, options.sequences) = (strategy, NonZeroUsize::new(2).unwrap());
        assert_eq!(replies(&mut load(&options)), expected, "{strategy}");
    }
}

#[test]
fn ranks_outwait_their_deadline_for_a_download() {
    let mut options = on_ranks(3);
    options.launch.timeout = Duration::from_secs(2);
    let job = Job::start(&options).unwrap();
    thread::sleep(2 * options.launch.timeout);
    let engine = job.load(&MODEL.into(), &mut |_| ()).unwrap().unwrap();
    assert_eq!(engine.setup().ranks, 3);
}
