use std::fs;

use headspan_generate::{
    Event, FinishReason, Format, Generator, Prompt, Reply, Scheduler, TextFiles,
};
use serde_json::{Value, json};

use crate::scripted::{END, Scripted, byte_tokenizer, generator, ids};
use crate::{assert_refused, options};

const THINK: u32 = 259;
const END_THINK: u32 = 260;

/// Every token is possible, and the `favourites` are likeliest in their order.
fn favouring(favourites: &[u32]) -> Vec<(u32, f32)> {
    let rank = |id| favourites.iter().position(|&favourite| favourite == id).unwrap_or(99);
    (0..=END_THINK).map(|id| (id, -(rank(id) as f32))).collect()
}

fn reply(generator: &mut Generator<Scripted>, prompt: Vec<u32>, format: Format) -> Reply {
    let options = options(|o| o.format = Some(format));
    generator.generate(&[Prompt::Tokens(prompt)], &options).unwrap().replies().unwrap().remove(0)
}

#[test]
fn logits_that_favour_white_space_or_the_end_still_give_json_that_ends() {
    let schema = json!({"type": "object", "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"], "additionalProperties": false});
    for favourites in [ids(" "), ids("\n "), vec![END]] {
        let mut generator = generator(json!({}), move |_| favouring(&favourites));
        for (schema, expected) in
            [(&schema, json!({"ok": false})), (&json!({"type": "boolean"}), json!(false))]
        {
            let reply = reply(&mut generator, vec![1], Format::JsonSchema(schema.clone()));
            assert_eq!(serde_json::from_str::<Value>(&reply.text).unwrap(), expected);
            assert_eq!(reply.finish_reason, FinishReason::Stop);
        }
    }
}

#[test]
fn sampled_answers_conform_to_their_schema() {
    let schema = json!({"type": "object", "additionalProperties": false, "required": ["é", "n"],
        "properties": {"é": {"type": "string", "maxLength": 4},
            "n": {"type": "integer", "minimum": 3, "maximum": 12}}});
    let mut generator = generator(json!({"do_sample": true, "top_k": 0}), |_| favouring(&[]));
    let options = options(|o| {
        (o.format, o.choices, o.seed) = (Some(Format::JsonSchema(schema)), Some(20), Some(1));
    });
    let replies = generator.generate(&[">".into()], &options).unwrap().replies().unwrap();
    assert!(replies.len() == 20 && replies[0].text != replies[1].text);
    for reply in replies {
        let answer: Value = serde_json::from_str(&reply.text).unwrap();
        assert!(answer["é"].as_str().unwrap().chars().count() <= 4, "{answer}");
        assert!((3..=12).contains(&answer["n"].as_u64().unwrap()), "{answer}");
    }
}

#[test]
fn any_json_is_an_object_and_an_open_grammar_ends_at_the_end_token() {
    let mut generator = generator(json!({}), |_| favouring(&[END, 125, 55]));
    assert_eq!(reply(&mut generator, vec![1], Format::Json).text, "{}");
    let digits = reply(&mut generator, vec![1], Format::Lark("start: /[0-9]{2,}/".into()));
    assert_eq!(digits.tokens, [55, 55, END]);
}

#[test]
fn a_format_binds_the_answer_and_not_the_reasoning() {
    let (folder, mut tokenizer) = (tempfile::tempdir().unwrap(), byte_tokenizer());
    for (id, content) in [(THINK, "<think>"), (END_THINK, "</think>")] {
        let token = json!({"id": id, "content": content, "special": false, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false});
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("config.json"), json!({"eos_token_id": END}).to_string()).unwrap();
    // It would always rather end, and after its reasoning it would write newlines for ever.
    let model = Scripted::new(|seen| match seen.iter().rfind(|&&id| id != 10) {
        Some(&THINK) => favouring(&[END, 120]),
        Some(120) => favouring(&[END, END_THINK]),
        _ => favouring(&[END, THINK, 10]),
    });
    let mut generator = Generator::new(model, TextFiles::read(folder.path()).unwrap());
    for (prompt, expected) in [
        (vec![1], "<think>x</think>\n\n7"),
        (vec![1, THINK, 10], "x</think>\n\n7"),
        (vec![1, THINK, 10, 10, END_THINK, 10, 10], "7"),
    ] {
        let seven = Format::JsonSchema(json!({"const": 7}));
        assert_eq!(reply(&mut generator, prompt, seven).text, expected);
    }
}

#[test]
fn a_token_that_is_too_long_for_a_grammar_is_never_chosen() {
    const LONG: u32 = 259;
    let (folder, mut tokenizer) = (tempfile::tempdir().unwrap(), byte_tokenizer());
    let token = json!({"id": LONG, "content": "7".repeat(2000), "special": false,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("config.json"), json!({"eos_token_id": END}).to_string()).unwrap();
    let model = Scripted::new(|_| favouring(&[LONG, END, 55]));
    let mut generator = Generator::new(model, TextFiles::read(folder.path()).unwrap());
    let sevens = reply(&mut generator, vec![1], Format::Lark("start: /7+/".into()));
    assert_eq!(sevens.tokens, [55, END]);
}

#[test]
fn a_vocabulary_that_is_too_large_for_a_grammar_is_refused() {
    const WORDS: usize = 4500;
    let (folder, mut tokenizer) = (tempfile::tempdir().unwrap(), byte_tokenizer());
    tokenizer["added_tokens"] = json!([]);
    for id in 256..WORDS {
        tokenizer["model"]["vocab"][format!("{id:x<1024}")] = id.into();
    }
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let model = Scripted::new(|_| favouring(&[])).with_vocabulary(WORDS);
    let mut generator = Generator::new(model, TextFiles::read(folder.path()).unwrap());
    let options = options(|o| o.format = Some(Format::Json));
    assert_refused(generator.generate(&[Prompt::Tokens(vec![1])], &options), "bytes in all");
}

#[test]
fn a_wrong_format_is_refused_before_any_work() {
    let mut generator = generator(json!({}), |_| favouring(&[]));
    let link = |n: usize| {
        (
            n.to_string(),
            json!({"allOf": [{"$ref": format!("#/$defs/{}", n + 1)}], "type": "object"}),
        )
    };
    let chain = json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..2000).map(link))});
    for (schema, cause) in [
        (json!({"type": "banana"}), "banana"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "nsatisfiable"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"const": "x".repeat(1 << 20)}), "more than 1048576"),
        (json!(7), "format"),
        (chain, "format"),
    ] {
        let options = options(|o| o.format = Some(Format::JsonSchema(schema)));
        assert_refused(generator.generate(&[">".into()], &options), cause);
    }
    assert_eq!(generator.model().tokens_fed, 0);
}

#[test]
fn one_request_fails_and_the_other_goes_on() {
    let script =
        |seen: &[u32]| vec![(97, if seen[0] == 0 && seen.len() > 2 { f32::NAN } else { 0.0 })];
    let mut scheduler = Scheduler::new(Scripted::new(script), TextFiles::default());
    let [failing, healthy] = [0, 1].map(|first| {
        let options = options(|o| o.max_tokens = Some(5));
        let request = scheduler.intake().replies(&[Prompt::Tokens(vec![first])], &options);
        scheduler.submit(request.unwrap()).unwrap()
    });
    let mut ends = Vec::new();
    while !scheduler.is_idle() {
        ends.extend(scheduler.step().unwrap().into_iter().filter(|update| update.is_last));
    }
    assert!(ends.iter().map(|update| update.request).eq([failing, healthy]));
    assert_refused(ends[0].event.as_ref(), "not finite");
    assert!(matches!(&ends[1].event, Ok(Event::Done { reply, .. }) if reply.tokens == [97; 5]));
}

#[test]
fn a_token_gives_its_bytes() {
    let generator = generator(json!({}), |_| Vec::new());
    let tokenizer = generator.files().tokenizer().unwrap();
    assert!((0..=255).all(|byte: u8| tokenizer.token_bytes(byte.into()) == [byte]));
    assert_eq!([END, 299].map(|id| tokenizer.token_bytes(id)), [&b"<end>"[..], b""]);

    let folder = tempfile::tempdir().unwrap();
    let decoders = json!([{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"}, {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0}]);
    let pieces = json!({"decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": {"▁é": 0, "<0xC3>": 1, "▁": 2}, "merges": []}});
    fs::write(folder.path().join("tokenizer.json"), pieces.to_string()).unwrap();
    let files = TextFiles::read(folder.path()).unwrap();
    let bytes = [0, 1, 2].map(|id| files.tokenizer().unwrap().token_bytes(id));
    assert_eq!(bytes, [" é".as_bytes(), b"\xc3", b" "]);
}
