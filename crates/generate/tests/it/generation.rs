use headspan_generate::{FinishReason, Generator, Message, Options, Prompt, Reply, Role};
use proptest::prelude::*;
use serde_json::json;

use crate::scripted::{BLANK, END, LIMITS, OTHER, Scripted, generator, ids, reciting};
use crate::{assert_refused, options, seeded};

fn raw(text: &str) -> Prompt {
    Prompt::Raw(text.into())
}

fn reply(generator: &mut Generator<Scripted>, options: &Options) -> Reply {
    generator.generate(&[raw(">")], options).unwrap().replies().unwrap().remove(0)
}

fn pieces(generator: &mut Generator<Scripted>, options: &Options) -> Vec<String> {
    generator.generate(&[raw(">")], options).unwrap().text().map(Result::unwrap).collect()
}

/// Four letters and sometimes the end, with logits that depend on every token of the sequence.
fn babble(seen: &[u32]) -> Vec<(u32, f32)> {
    let hash = seen.iter().fold(7u32, |hash, &id| (hash ^ id).wrapping_mul(0x0100_0193));
    let letters = (0..4).map(|i| (u32::from(b'a') + i, (hash >> (8 * i) & 0xff) as f32 / 256.0));
    letters.chain([(END, if hash % 11 == 0 { 2.0 } else { -9.0 })]).collect()
}

#[test]
fn every_listed_end_id_stops() {
    let script = [ids("hi"), vec![OTHER], ids("more")].concat();
    let listed = json!({"eos_token_id": [END, OTHER]});
    let stopped = reply(&mut reciting(listed, script.clone()), &Options::default());
    assert_eq!((&*stopped.text, stopped.finish_reason), ("hi", FinishReason::Stop));
    assert_eq!(stopped.tokens, script[..3]);
    let mut unlisted = reciting(json!({}), script);
    assert_eq!(reply(&mut unlisted, &Options::default()).text, "himore");
    assert_eq!(reply(&mut unlisted, &options(|o| o.stop = vec!["<other>".into()])).text, "hi");
}

#[test]
fn a_character_split_over_tokens_is_streamed_whole() {
    let mut generator = reciting(json!({}), ids("a🌍é"));
    assert_eq!(pieces(&mut generator, &Options::default()), ["a", "🌍", "é"]);
    assert_eq!(pieces(&mut generator, &options(|o| o.max_tokens = Some(3))), ["a", "\u{fffd}"]);
}

#[test]
fn a_long_run_of_unfinished_characters_loses_none() {
    let text = "\u{fffd}".repeat(50) + "🌍";
    assert_eq!(pieces(&mut reciting(json!({}), ids(&text)), &Options::default()).concat(), text);
}

#[test]
fn a_stop_string_over_three_tokens_is_cut_exactly() {
    let mut generator = reciting(json!({}), ids("xENyEENDz"));
    let stop = options(|o| o.stop = vec!["END".into()]);
    assert_eq!(pieces(&mut generator, &stop), ["x", "ENy", "E"]);
    let whole = reply(&mut generator, &stop);
    assert_eq!((&*whole.text, whole.finish_reason), ("xENyE", FinishReason::Stop));
}

#[test]
fn an_id_without_text_is_never_sampled() {
    let mut generator = generator(json!({}), |_| vec![(BLANK, 50.0), (97, 0.0)]);
    for temperature in [0.0, 1.0] {
        let mut options = options(|o| o.max_tokens = Some(20));
        options.sampling.temperature = Some(temperature);
        assert_eq!(reply(&mut generator, &options).tokens, [97; 20]);
    }
}

#[test]
fn a_reply_ends_at_its_limit_or_the_context() {
    let mut generator = generator(json!({}), |_| vec![(97, 0.0)]);
    for (max_tokens, len) in [(Some(0), 0), (Some(5), 5), (None, LIMITS.context)] {
        let reply = reply(&mut generator, &options(|o| o.max_tokens = max_tokens));
        assert_eq!((reply.tokens.len(), reply.finish_reason), (len, FinishReason::Length));
    }
}

#[test]
fn sampling_defaults_come_from_the_generation_config() {
    let letters = |config, top_k| {
        let mut generator = generator(config, |_| vec![(97, 0.2), (98, 0.1), (99, 0.0)]);
        let mut tokens = reply(&mut generator, &options(|o| o.sampling.top_k = top_k)).tokens;
        tokens.sort();
        tokens.dedup();
        tokens
    };
    assert_eq!(letters(json!({"temperature": 0.6}), None), [97]);
    assert_eq!(letters(json!({"do_sample": true, "top_k": 2}), None), [97, 98]);
    assert_eq!(letters(json!({"do_sample": true, "top_k": 2}), Some(0)), [97, 98, 99]);
    assert_eq!(letters(json!({"do_sample": true, "top_k": -1}), None), [97, 98, 99]);
    assert_eq!(letters(json!({}), Some(2)), [97, 98]);
}

#[test]
fn a_batch_larger_than_the_model_gives_each_prompt_its_single_reply() {
    let mut generator = generator(json!({"do_sample": true}), babble);
    let options = options(|o| o.seed = Some(3));
    let prompts = ["one", "a second", "3", "the fourth", "five", "one"].map(raw);
    let batch = generator.generate(&prompts, &options).unwrap().replies().unwrap();
    for (index, batched) in batch.iter().enumerate() {
        let single = generator.generate(&prompts[index..=index], &options).unwrap();
        let is_a_copy = index == 5;
        assert_eq!(single.replies().unwrap()[0].tokens != batched.tokens, is_a_copy);
    }
}

#[test]
fn a_conversation_keeps_the_common_prefix_and_replies_as_a_cold_run_does() {
    let first = [ids("u:Hi"), vec![END], ids("a:")].concat();
    let reasoned = [first.clone(), ids("<think>hm</think>Yes"), vec![END]].concat();
    let mut generator = generator(json!({}), move |seen| match reasoned.strip_prefix(seen) {
        Some([next, ..]) => vec![(*next, 0.0)],
        _ => babble(seen),
    });
    let options = options(|o| o.max_tokens = Some(30));
    let mut messages = vec![Message::new(Role::User, "Hi")];
    let answer = generator.converse(&messages, &options).unwrap().replies().unwrap().remove(0);
    assert_eq!(answer.text, "<think>hm</think>Yes");
    messages.extend([Message::new(Role::Assistant, answer.text), Message::new(Role::User, "So?")]);

    let fed = generator.model().tokens_fed;
    let warm = generator.converse(&messages, &options).unwrap().replies().unwrap().remove(0);
    assert_eq!(warm.cached_tokens, first.len());
    let new_tokens = warm.prompt_tokens.len() - first.len() + warm.tokens.len() - 1;
    assert_eq!(generator.model().tokens_fed - fed, new_tokens);
    let again = generator.converse(&messages, &options).unwrap().replies().unwrap().remove(0);
    let cold = generator.generate(&[Prompt::Chat(messages)], &options).unwrap().replies().unwrap();
    assert_eq!((cold[0].cached_tokens, &cold[0].tokens), (0, &warm.tokens));
    assert_eq!(again.tokens, warm.tokens);
}

#[test]
fn wrong_prompts_and_options_are_refused_and_leave_the_generator_usable() {
    let mut generator = reciting(json!({}), ids("fine"));
    let plain = Options::default();
    for (prompt, options, cause) in [
        (Prompt::Tokens(vec![1, 300]), &plain, "id 300 is past the vocabulary of 300"),
        (raw(&"x".repeat(201)), &plain, "201 tokens, more than the context of 200"),
        (
            raw(&format!("{}é", "<other>".repeat(1 << 20))),
            &plain,
            "7340034 bytes, far more than fit",
        ),
        (raw(""), &plain, "empty"),
        (raw(">"), &options(|o| o.stop = vec![String::new()]), "stop string"),
        (raw(">"), &options(|o| o.sampling.temperature = Some(f32::NAN)), "temperature"),
        (raw(">"), &options(|o| o.sampling.top_p = Some(1.5)), "top-p"),
    ] {
        assert_refused(generator.generate(&[prompt], options), cause);
    }
    assert_eq!(reply(&mut generator, &plain).text, "fine");
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    let mut generator = generator(json!({}), |_| vec![(97, 1.0), (98, -f32::NAN)]);
    let mut events = generator.generate(&[raw(">")], &Options::default()).unwrap();
    assert_refused(events.next().unwrap(), "not finite");
    assert!(events.next().is_none());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn pieces_join_to_the_text_before_the_stop(text in "[abé🌍]{0,12}", stop in "[abé🌍]{1,3}") {
        let options = options(|o| o.stop = vec![stop.clone()]);
        let streamed = pieces(&mut reciting(json!({}), ids(&text)), &options).concat();
        prop_assert_eq!(streamed, text.split(&stop).next().unwrap());
    }

    #[test]
    fn any_bytes_stream_as_they_decode(bytes in prop::collection::vec(any::<u8>(), 0..40)) {
        let mut generator = reciting(json!({}), bytes.iter().map(|&byte| byte.into()).collect());
        let streamed = pieces(&mut generator, &Options::default()).concat();
        prop_assert_eq!(streamed, String::from_utf8_lossy(&bytes));
    }

    #[test]
    fn a_conversation_has_the_tokens_of_its_whole_text(
        edits in prop::collection::vec((0..5usize, "(<end>|<end>!|<end|<other>|[ é!]){0,4}"), 1..8),
    ) {
        let mut generator = reciting(json!({}), vec![]);
        let (options, mut messages) = (options(|o| o.max_tokens = Some(0)), Vec::new());
        for (kept, content) in edits {
            messages.truncate(kept);
            messages.push(Message::new(Role::User, content));
            let replies = generator.converse(&messages, &options).unwrap().replies().unwrap();
            let turn = |m: &Message| [ids(&format!("u:{}", m.content)), vec![END]].concat();
            let whole: Vec<_> = messages.iter().flat_map(turn).chain(ids("a:")).collect();
            prop_assert_eq!(&replies[0].prompt_tokens, &whole);
        }
    }
}
