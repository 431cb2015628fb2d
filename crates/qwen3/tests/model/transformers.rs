//! One rank against the logits that `transformers` computed in f32.

use headspan_attention_cpu::{Algorithm, Isa};
use headspan_qwen3::{Feed, Readout};

use crate::{Fixture, Setup, assert_close, logits_in_chunks};

#[test]
fn every_fixture_matches_by_prefill_in_chunks_and_token_by_token() {
    let by_isa = Isa::available().into_iter().map(|isa| Setup { isa, ..Setup::exact() });
    let by_algorithm = [Algorithm::Standard, Algorithm::Serial]
        .map(|algorithm| Setup { algorithm, ..Setup::exact() });
    for setup in by_isa.chain(by_algorithm) {
        for name in [
            "qwen3-tied",
            "qwen3-untied-sharded",
            "qwen3-yarn",
            "qwen3-16-heads",
            "llama",
            "qwen2",
            "qwen3-moe",
            "qwen3-moe-stacked",
            "granite-moe",
        ] {
            let Fixture { checkpoint, tokens, logits } = Fixture::open(name);
            setup.run(&checkpoint, |model| {
                for chunk in [tokens.len(), 13, 1] {
                    assert_close(
                        &logits_in_chunks(model, &tokens, chunk),
                        &logits,
                        1e-4,
                        &(name, chunk, &setup),
                    );
                }
            });
        }
    }
}

#[test]
fn a_refused_feed_names_its_cause_on_every_rank_and_changes_nothing() {
    let Fixture { checkpoint, tokens, logits } = Fixture::open("qwen3-tied");
    let mut setup = Setup { ranks: 3, ..Setup::exact() };
    setup.options.context = Some(tokens.len());
    let results = setup.run(&checkpoint, |model| {
        let (long, past_the_end) =
            ([&tokens[..], &[0]].concat(), [checkpoint.config().vocabulary as u32]);
        let feed = |tokens| Feed { sequence: 0, tokens };
        for (feeds, cause) in [
            (&[feed(&long)][..], "do not fit the context"),
            (&[feed(&past_the_end)], "past the vocabulary"),
            (&[feed(&[])], "no tokens"),
            (&[feed(&[1]), feed(&[2])], "twice"),
        ] {
            let error =
                model.feed(feeds, Readout::Last, |_, _, _| panic!("nothing ran")).unwrap_err();
            assert!(error.is_refusal() && error.to_string().contains(cause), "{error}");
        }
        crate::all_logits(model, &[&tokens]).remove(0)
    });
    assert_close(&results[0], &logits, 1e-4, &setup);
}
