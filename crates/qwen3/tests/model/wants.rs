//! Each input of a step gets what it wants, whatever the others want.

use std::fs;

use headspan_parallel::{Split, Strategy};
use headspan_qwen3::{Candidate, Checkpoint, Error, Input, Output, Values, Want};

use crate::{Fixture, Model, Setup, all_logits, assert_close};

fn outputs(model: &mut Model, inputs: &[Input]) -> Vec<Output<'static>> {
    let mut outputs = Vec::new();
    model.run(inputs, |output| outputs.push(output.into_static())).unwrap();
    outputs.sort_by_key(|output| output.input);
    outputs
}

#[test]
fn one_step_serves_every_kind_of_want() {
    let Fixture { checkpoint, tokens, .. } = Fixture::open("qwen3-tied");
    let (vocabulary, tokens) = (checkpoint.config().vocabulary, &tokens[..20]);
    let logits = Setup::exact().run(&checkpoint, |model| all_logits(model, &[tokens]).remove(0));
    let logits: Vec<_> = logits[0].chunks(vocabulary).collect();
    let chosen = vec![vocabulary as u32 - 1, 3, 50, 3];
    let wants = [
        Want::Top { last: 3, k: 4, below: 60 },
        Want::Nothing,
        Want::Chosen { last: 2, ids: chosen.clone() },
        Want::Logits { last: usize::MAX },
        Want::Hidden { last: 0 },
        Want::Top { last: 20, k: 2, below: usize::MAX },
    ];
    let inputs: Vec<_> =
        wants.into_iter().enumerate().map(|(id, want)| Input::new(id, tokens, want)).collect();

    let mut expected = Vec::new();
    for (index, input) in inputs.iter().enumerate() {
        for token in input.wanted_tokens() {
            let row = logits[token];
            let values = match input.want {
                Want::Top { k, below, .. } => {
                    let all = (0..).zip(row).map(|(id, &logit)| Candidate { id, logit });
                    let mut best: Vec<_> = all.take(below).collect();
                    best.sort_by(|a, b| b.logit.total_cmp(&a.logit));
                    Values::Top(best[..k].to_vec().into())
                }
                Want::Chosen { .. } => {
                    Values::Chosen(chosen.iter().map(|&id| row[id as usize]).collect())
                }
                _ => Values::Logits(row.into()),
            };
            expected.push(Output::new(index, token, values));
        }
    }
    assert_eq!(expected.len(), 45);
    for (ranks, strategy) in
        [(1, Strategy::Auto), (3, Strategy::Headwise), (4, Strategy::Data), (3, Strategy::Pipeline)]
    {
        let setup = Setup { ranks, split: Split::new(strategy), ..Setup::exact() };
        assert_eq!(setup.run(&checkpoint, |model| outputs(model, &inputs))[0], expected);
    }
}

#[test]
fn hidden_states_times_the_output_layer_are_the_logits() {
    let Fixture { checkpoint, tokens, logits } = Fixture::open("qwen3-tied");
    let (vocabulary, hidden) = (checkpoint.config().vocabulary, checkpoint.config().hidden);
    let head = checkpoint.tensor("lm_head.weight", &[vocabulary, hidden]).unwrap();
    let mut rows = vec![headspan_tensor::bf16::ZERO; vocabulary * hidden];
    head.read_rows(0, bytemuck::cast_slice_mut(&mut rows)).unwrap();

    for (ranks, strategy) in [(2, Strategy::Data), (4, Strategy::Hybrid), (2, Strategy::Pipeline)] {
        let setup = Setup { ranks, split: Split::new(strategy), ..Setup::exact() };
        let input = [Input::new(1, &tokens[..], Want::Hidden { last: tokens.len() })];
        let mut actual = Vec::new();
        for output in setup.run(&checkpoint, |model| outputs(model, &input)).remove(0) {
            let Values::Hidden(state) = output.values else { panic!("states were asked for") };
            actual.extend(rows.chunks(hidden).map(|row| {
                row.iter().zip(&*state).map(|(weight, x)| weight.to_f32() * x).sum::<f32>()
            }));
        }
        assert_close(&actual, &logits, 1e-4, &strategy);
    }
}

#[test]
fn a_chosen_id_past_the_vocabulary_is_refused_and_changes_nothing() {
    let Fixture { checkpoint, .. } = Fixture::open("qwen3-tied");
    Setup { ranks: 2, ..Setup::exact() }.run(&checkpoint, |model| {
        let wrong = Want::Chosen { last: 1, ids: vec![1 << 20] };
        let inputs = [Input::new(0, vec![1], Want::Nothing), Input::new(1, vec![1], wrong)];
        let error = model.run(&inputs, |_| ()).unwrap_err();
        assert!(matches!(error, Error::Token { token: 0x10_0000, .. }) && error.is_refusal());
        assert_eq!(model.len(0), 0);
    });
}

#[test]
fn without_an_output_layer_there_are_states_but_no_logits() {
    let (tied, folder) = (Fixture::folder("qwen3-tied"), tempfile::tempdir().unwrap());
    let config = fs::read_to_string(tied.join("config.json")).unwrap();
    let untied =
        config.replace(r#""tie_word_embeddings": true"#, r#""tie_word_embeddings": false"#);
    fs::write(folder.path().join("config.json"), untied).unwrap();
    fs::copy(tied.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();

    Setup::exact().run(&Checkpoint::open(folder.path()).unwrap(), |model| {
        let error = model.run(&[Input::new(0, vec![1], Want::Logits { last: 1 })], |_| ());
        assert!(error.unwrap_err().to_string().contains("no tensor `lm_head.weight`"));
        assert_eq!(outputs(model, &[Input::new(0, vec![1], Want::Hidden { last: 1 })]).len(), 1);
    });
}

#[test]
fn a_fork_continues_as_its_source_would() {
    let Fixture { checkpoint, tokens, .. } = Fixture::open("qwen3-tied");
    let (start, rest) = tokens.split_at(tokens.len() - 5);
    let last = Want::Logits { last: 5 };
    let cases = [
        (Strategy::Headwise, 1),
        (Strategy::Sequence, 1),
        (Strategy::Data, 2),
        (Strategy::Pipeline, 1),
    ];
    for (strategy, to) in cases {
        Setup { ranks: 2, split: Split::new(strategy), ..Setup::exact() }.run(
            &checkpoint,
            |model| {
                outputs(model, &[Input::new(0, start, Want::Nothing)]);
                let expected = outputs(model, &[Input::new(0, rest, last.clone())]);
                assert_eq!(model.fork(0, to, start.len()).unwrap(), start.len());
                model.truncate(0, 0);
                assert_eq!(outputs(model, &[Input::new(to, rest, last.clone())]), expected);
                // Under `data` these two are on different ranks.
                let shared = model.fork(to, 3, 9).unwrap();
                assert_eq!(
                    (shared, model.len(3)),
                    if strategy == Strategy::Data { (0, 0) } else { (9, 9) }
                );
            },
        );
    }
}
