//! The handle, as a program uses it.

use std::num::NonZeroUsize;
use std::thread;
use std::time::Duration;

use headspan_engine::text::{Options, Prompt};
use headspan_engine::{Activations, Engine, EngineOptions, Error, Job, KvCache, Strategy};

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
        let failed = engine.logits(&[1, 2, 3], None, |_| Err(Error::TooShort(7)));
        assert!(matches!(failed, Err(Error::TooShort(7))));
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

#[test]
#[cfg(target_os = "linux")]
fn a_length_that_cannot_fit_is_refused_and_the_engine_goes_on() {
    use headspan_engine::ModelSource;

    // Half a mebibyte a token, so the whole context would take 8 TiB.
    let mut config = ModelSource::from(MODEL).config().unwrap();
    (config.heads, config.kv_heads, config.head_dim) = (16, 16, 2048);
    (config.hidden, config.context) = (16, 1 << 24);
    let mut engine = Engine::load(ModelSource::Random(config), &on_ranks(2)).unwrap().unwrap();
    let (tokens, mut options) = (vec![1; 1 << 24], Options::default());
    options.max_tokens = Some(2);

    let refusals = [
        engine.logits(&tokens, NonZeroUsize::new(1), |_| Ok(())),
        engine.time(64, 1, (1 << 18) - 1).map(drop),
        engine.generate(&[Prompt::Tokens(tokens)], &options).unwrap().replies().map(drop),
    ];
    for refusal in refusals {
        let message = refusal.unwrap_err().to_string();
        let expected = "16777216 tokens are too many for memory: their KV cache needs 8796.09 GB";
        assert!(message.starts_with(expected), "{message}");
    }
    let replies = engine.generate(&[Prompt::Tokens(vec![1])], &options).unwrap().replies();
    assert_eq!(replies.unwrap()[0].tokens.len(), 2);
}
