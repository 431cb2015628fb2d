//! The model commands, run as a user runs them.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use safetensors::SafeTensors;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const HEADSPAN: &str = env!("CARGO_BIN_EXE_headspan");
const EXACT: &str = "--kv-cache f32 --activations f32";
const STRATEGIES: [&str; 4] = ["headwise", "sequence", "hybrid", "data"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../qwen3/tests/fixtures").join(name)
}

/// The command with these words, on one thread a rank.
fn headspan(model: &Path, words: &str) -> Command {
    with_arguments(Command::new(HEADSPAN), model, words)
}

fn with_arguments(mut command: Command, model: &Path, words: &str) -> Command {
    command.args(words.split_whitespace()).args(["--threads", "1", "--model"]).arg(model);
    command.env("HEADSPAN_MACHINE", "builtin");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json_lines(output: Output) -> Vec<Value> {
    succeeded(output).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn records(command: &mut Command) -> Vec<Value> {
    json_lines(command.arg("--json").output().unwrap())
}

#[track_caller]
fn assert_fails(command: &mut Command, status: i32, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(cause) && !message.contains("panicked"), "no `{cause}` in {message}");
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(status), &b""[..]), "{message}");
}

fn comma_separated(ids: impl IntoIterator<Item = impl ToString>) -> String {
    ids.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(",")
}

fn recorded<T: bytemuck::Pod>(file: &Path, name: &str) -> Vec<T> {
    let bytes = fs::read(file).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    bytemuck::pod_collect_to_vec(tensor.data())
}

/// A fixture's tokens, and the logits that `transformers` gave for them.
fn expected(name: &str) -> (Vec<i64>, Vec<f32>) {
    let file = fixture(name).join("expected.safetensors");
    (recorded(&file, "tokens"), recorded(&file, "logits"))
}

fn logits(mut command: Command, tokens: &[i64]) -> Vec<f32> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("logits.npy");
    command.args(["--tokens", &comma_separated(tokens), "--output"]).arg(&path);
    succeeded(command.output().unwrap());
    let bytes = fs::read(path).unwrap();
    let data_start = 10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
    bytemuck::pod_collect_to_vec(&bytes[data_start..])
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (at, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!((a - e).abs() <= tolerance, "{case}: {a} is not {e} at {at}");
    }
}

fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture(name).join(file), folder.path().join(file)).unwrap();
    }
    folder
}

/// A copy of a fixture that takes text: each printable ASCII character is a token, and the
/// template keeps only the first letters of earlier replies.
fn talking_model() -> TempDir {
    let folder = copy_of("qwen3-16-heads");
    let letters = (' '..='~').chain(['\n']).zip(0..);
    let vocabulary: Map<_, _> = letters.map(|(letter, id)| (letter.into(), id.into())).collect();
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    let tokenizer = json!({"model": model, "decoder": {"type": "Fuse"}});
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let template = "{% for m in messages %}{{ m.role }}: \
        {{ m.content[:3] if m.role == 'assistant' else m.content }};{% endfor %}assistant: ";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    folder
}

fn edit_config(folder: &Path, changes: Value) {
    let path = folder.join("config.json");
    let mut config: Map<_, _> = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    fs::write(path, json!(config).to_string()).unwrap();
}

/// A whole checkpoint of 8 TB, in a file that is all one hole.
fn huge_model() -> TempDir {
    let (folder, wide) = (copy_of("qwen3-16-heads"), 2_000_000);
    edit_config(folder.path(), json!({"vocab_size": wide, "hidden_size": wide}));
    let path = folder.path().join("model.safetensors");
    let (mut header, mut end) = (Map::new(), 0);
    for (name, tensor) in SafeTensors::deserialize(&fs::read(&path).unwrap()).unwrap().tensors() {
        let widen = |&size| if size == 101 || size == 64 { wide } else { size };
        let (shape, start): (Vec<_>, _) = (tensor.shape().iter().map(widen).collect(), end);
        end += 2 * shape.iter().product::<usize>();
        header.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}));
    }
    let header = json!(header).to_string();
    let mut file = fs::File::create(path).unwrap();
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    folder
}

fn type_in(child: &mut Child, text: &str) {
    child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
fn logits_equal_those_of_transformers() {
    let names = ["qwen3-tied", "qwen3-untied-sharded", "qwen3-yarn", "qwen3-16-heads", "llama"];
    for name in names {
        let (tokens, expected) = expected(name);
        for options in [
            "",
            "--chunk 1 --attention-algo serial --isa portable",
            "--chunk 9 --ranks 3 --parallel-strategy headwise --shares 2,1,1",
            "--chunk 33 --ranks 2 --parallel-strategy sequence --attention-algo standard",
            "--ranks 4 --parallel-strategy hybrid --grid 2x2",
        ] {
            let command = headspan(&fixture(name), &format!("logits {EXACT} {options}"));
            assert_close(&logits(command, &tokens), &expected, 1e-4, &format!("{name} {options}"));
        }
    }
}

#[test]
fn far_positions_are_told_apart_in_a_bf16_model() {
    let file = fixture("qwen3-tied").join("far.safetensors");
    let (positions, expected) = (recorded::<i64>(&file, "positions"), recorded(&file, "logits"));
    let tokens: Vec<_> = (0..=positions[2]).map(|position| position % 10).collect();
    let all = logits(headspan(&fixture("qwen3-tied"), &format!("logits {EXACT}")), &tokens);
    for (position, expected) in positions.into_iter().zip(expected.chunks(101)) {
        assert_close(&all[101 * position as usize..][..101], expected, 1e-4, &position.to_string());
    }
}

#[test]
fn each_narrower_type_changes_the_logits_a_little() {
    let (tokens, _) = expected("qwen3-16-heads");
    let run = |options| logits(headspan(&fixture("qwen3-16-heads"), options), &tokens);
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    let exact = run("logits --kv-cache f32 --activations f32");
    for options in [
        "logits --kv-cache f16 --activations f32",
        "logits --kv-cache bf16 --activations f32",
        "logits --kv-cache q8 --activations f32",
        "logits --kv-cache f32 --activations bf16",
        "logits --kv-cache f16 --activations bf16",
        "logits --kv-cache f32 --weights q8",
    ] {
        let error = norm(&mut run(options).into_iter().zip(&exact).map(|(a, e)| a - e));
        assert!(
            error > 0.0 && error < 0.1 * norm(&mut exact.iter().copied()),
            "{options}: {error}"
        );
    }
}

#[test]
fn the_yarn_option_equals_yarn_in_the_config() {
    let folder = copy_of("qwen3-yarn");
    let plain = json!({"rope_parameters": {"rope_theta": 1000}, "max_position_embeddings": 64});
    edit_config(folder.path(), plain);
    let (tokens, expected) = expected("qwen3-yarn");
    let command = headspan(folder.path(), &format!("logits {EXACT} --rope-scaling yarn:4"));
    assert_close(&logits(command, &tokens), &expected, 1e-4, "yarn:4");
}

#[test]
fn a_greedy_reply_follows_the_highest_logits() {
    let model = fixture("qwen3-untied-sharded");
    let words = format!("generate {EXACT} --tokens 5,6,7 --max-tokens 12");
    let printed = succeeded(headspan(&model, &words).output().unwrap());
    let reply: Vec<i64> = printed.trim_end().split(',').map(|id| id.parse().unwrap()).collect();
    let all =
        logits(headspan(&model, &format!("logits {EXACT}")), &[&[5, 6, 7], &reply[..]].concat());
    assert_eq!(reply.len(), 12);
    for (row, id) in all.chunks(101).skip(2).zip(reply) {
        assert!(row.iter().all(|&logit| logit <= row[id as usize]));
    }
}

#[test]
fn a_batch_gives_each_prompt_its_own_reply_under_every_strategy() {
    let model = talking_model();
    let prompts = ["a", "A longer prompt, of some length", "Three", "And a fourth"];
    for sampling in ["--temperature 0", "--top-k 5 --seed 1", "--top-p 0.9 --seed 2"] {
        let words = format!("generate {EXACT} --max-tokens 10 {sampling}");
        let single =
            |prompt| succeeded(headspan(model.path(), &words).arg(prompt).output().unwrap());
        let singles = prompts.map(single).join("\n");
        for strategy in STRATEGIES {
            let words = format!("{words} --ranks 3 --parallel-strategy {strategy}");
            let batch = succeeded(headspan(model.path(), &words).args(prompts).output().unwrap());
            assert_eq!(batch, singles, "{words}");
        }
    }
}

#[test]
fn a_second_turn_keeps_the_common_prefix_and_equals_a_cold_run() {
    let model = talking_model();
    let options = format!("{EXACT} --max-tokens 12 --json");
    for strategy in STRATEGIES {
        let words = format!("chat {options} --ranks 4 --parallel-strategy {strategy}");
        let mut chat = headspan(model.path(), &words).spawn().unwrap();
        type_in(&mut chat, "A first message, in \\\ntwo lines\n\nSecond\r\n/reset\nSecond");
        let [first, second, afresh] = &json_lines(chat.wait_with_output().unwrap())[..] else {
            panic!("three messages get three replies");
        };
        let prompt = |reply: &Value| reply["prompt_tokens"].as_array().unwrap().clone();
        assert!(second["cached_tokens"].as_u64().unwrap() >= prompt(first).len() as u64 + 3);
        assert_eq!(prompt(afresh).len(), "user: Second;assistant: ".len());
        let cold = format!("generate {options} --tokens {}", comma_separated(prompt(second)));
        let cold = json_lines(headspan(model.path(), &cold).output().unwrap());
        assert_eq!(second["tokens"], cold[0]["tokens"], "{strategy}");
    }
}

#[test]
fn ranks_outwait_their_deadline_at_the_chat_prompt() {
    let model = talking_model();
    let words = "chat --ranks 2 --timeout 2 --max-tokens 3 --json";
    let mut chat = headspan(model.path(), words).spawn().unwrap();
    thread::sleep(Duration::from_secs(5));
    type_in(&mut chat, "Still there?\n");
    assert_eq!(json_lines(chat.wait_with_output().unwrap())[0]["finish_reason"], "length");
}

#[test]
fn a_prompt_file_gives_the_same_prompt_however_it_is_saved() {
    let model = talking_model();
    let path = model.path().join("prompt.txt");
    let windows = "\u{feff}one\r\ntwo\r\n\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    fs::write(&path, windows.collect::<Vec<_>>()).unwrap();
    let mut command = headspan(model.path(), "generate --max-tokens 1 --json --prompt-file -");
    let mut child = command.arg("--prompt-file").arg(path).arg("one\ntwo").spawn().unwrap();
    type_in(&mut child, "one\ntwo");
    let replies = json_lines(child.wait_with_output().unwrap());
    assert_eq!(replies.len(), 3);
    assert!(replies.iter().all(|reply| reply["prompt_tokens"] == replies[0]["prompt_tokens"]));
}

#[test]
fn perplexity_follows_from_the_logits_of_each_window() {
    let model = talking_model();
    let text = "Every token but the first is predicted once.";
    let path = model.path().join("text.txt");
    fs::write(&path, text).unwrap();
    let ids: Vec<_> = text.bytes().map(|byte| i64::from(byte - b' ')).collect();
    let mut surprise = 0.0;
    for (window, targets) in ids[..ids.len() - 1].chunks(16).zip(ids[1..].chunks(16)) {
        let rows = logits(headspan(model.path(), &format!("logits {EXACT}")), window);
        for (row, &target) in rows.chunks(101).zip(targets) {
            surprise += row.iter().map(|x| x.exp()).sum::<f32>().ln() - row[target as usize];
        }
    }
    let mut command = headspan(model.path(), &format!("perplexity {EXACT} --context 16 --ranks 2"));
    let result = &records(command.arg("--text-file").arg(path))[0];
    assert_eq!(result["tokens"], ids.len());
    let mean = result["perplexity"].as_f64().unwrap().ln() as f32;
    assert_close(&[mean], &[surprise / (ids.len() - 1) as f32], 1e-4, "the mean surprise");
}

#[test]
fn the_benchmark_reports_its_rates() {
    let bench = |decode| {
        let words =
            format!("bench model --seq-len 20 --decode {decode} --batch 3 --iters 1 --ranks 2");
        records(&mut headspan(&fixture("qwen3-tied"), &words)).remove(0)
    };
    let (report, number) = (bench(5), |value: &Value| value.as_f64().unwrap());
    let seconds = 60.0 / number(&report["prefill_tokens_per_s"])
        + 15.0 / number(&report["decode_tokens_per_s"]);
    assert!((seconds / number(&report["seconds"]) - 1.0).abs() < 1e-6);
    assert!(number(&report["peak_memory_bytes"]) > 1e6);
    assert!(bench(0)["decode_tokens_per_s"].is_null());
}

#[test]
fn wrong_usage_has_status_2() {
    for (words, cause) in [
        ("generate", "required"),
        ("generate --tokens 1,x", "`x`"),
        ("bench model --batch 4000000000", "65536"),
        ("generate --tokens 1 --top-p 2", "at most 1"),
        ("generate --tokens 1 --rope-scaling linear:2", "yarn:FACTOR"),
        ("generate --tokens 1 --revision v2", "--revision"),
        ("generate --tokens 1 --parallel-strategy rows", "headwise, sequence, hybrid"),
        ("generate --tokens 1 --ranks 3 --grid 2x2", "2x2"),
        ("generate --tokens 1 --ranks 3 --shares 1,2", "shares"),
    ] {
        assert_fails(&mut headspan(&fixture("llama"), words), 2, cause);
    }
}

/// Each way for a job to fail, as a model, the words of a command, and what the message names.
fn for_each_failure(mut check: impl FnMut(&Path, &str, &str)) {
    let (model, generate) = (talking_model(), "generate --tokens 1,2,3");
    let path = |file| model.path().join(file);
    check(&path("absent"), generate, "absent");
    check(model.path(), "generate --tokens 1,101", "id 101 is past the vocabulary of 101");
    check(model.path(), "generate --context 2 --tokens 1,2,3", "more than the context of 2");
    check(model.path(), "generate --context 50000 --tokens 1", "40960");
    check(model.path(), "generate --prompt-file absent.txt", "absent.txt");
    check(model.path(), "logits --tokens 1 --output absent/logits.npy", "absent/logits.npy");
    check(&fixture("llama"), "generate Hello", "no tokenizer");

    edit_config(model.path(), json!({"intermediate_size": 73}));
    check(model.path(), generate, "config.json implies");
    check(huge_model().path(), generate, "too large for memory");
    fs::File::options().write(true).open(path("model.safetensors")).unwrap().set_len(9999).unwrap();
    check(model.path(), generate, "cut off");
}

#[test]
fn every_failure_names_its_cause_on_one_rank_and_on_three() {
    for_each_failure(|model, words, cause| {
        for ranks in ["1", "3"] {
            assert_fails(headspan(model, words).args(["--ranks", ranks]), 1, cause);
        }
    });
}

#[test]
fn a_closed_pipe_ends_every_rank_quietly() {
    let words = "generate --tokens 1 --ranks 3";
    let mut child = headspan(&fixture("qwen3-tied"), words).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
}

#[test]
fn an_interrupt_leaves_no_file_behind() {
    // It opens the trace, and then waits for its prompt.
    let results = tempfile::tempdir().unwrap();
    let mut command = headspan(&fixture("llama"), "generate --prompt-file - --trace trace.json");
    let mut child = command.current_dir(results.path()).spawn().unwrap();
    let files = || fs::read_dir(results.path()).unwrap().count();
    let start = Instant::now();
    while files() == 0 && start.elapsed() < Duration::from_secs(60) {
        thread::sleep(Duration::from_millis(200));
    }
    // Waiting would close standard input, which must not be what ends it.
    let (drafts, _prompt) = (files(), child.stdin.take());
    // SAFETY: this only signals the child, which has not been waited for.
    unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
    assert_eq!((child.wait().unwrap().signal(), drafts, files()), (Some(libc::SIGTERM), 1, 0));
}

mod needs_model {
    use super::*;

    /// Holds the replies to some of the prompts to those of `transformers`.
    fn assert_replies_as_transformers(prompts: usize, options: &str) {
        let expected: Vec<Value> =
            serde_json::from_str(include_str!("fixtures/smollm2.json")).unwrap();
        let expected = &expected[..prompts];
        let words = format!("generate {EXACT} --max-tokens 40 {options}");
        let mut command = headspan(Path::new("HuggingFaceTB/SmolLM2-135M-Instruct"), &words);
        let replies = records(command.args(expected.iter().map(|e| e["prompt"].as_str().unwrap())));
        assert_eq!(replies.len(), prompts);
        for (reply, expected) in replies.iter().zip(expected) {
            for field in ["prompt_tokens", "text", "tokens"] {
                assert_eq!(reply[field], expected[field], "{options}");
            }
        }
    }

    #[test]
    #[ignore = "needs SmolLM2-135M-Instruct"]
    fn greedy_replies_equal_those_of_transformers() {
        assert_replies_as_transformers(6, "");
    }

    #[test]
    #[ignore = "needs SmolLM2-135M-Instruct"]
    fn the_reply_is_the_same_under_every_strategy() {
        for strategy in STRATEGIES {
            for ranks in [2, 3, 4, 6] {
                let options = format!("--ranks {ranks} --parallel-strategy {strategy}");
                assert_replies_as_transformers(2, &options);
            }
        }
    }
}

#[cfg(feature = "mpi")]
mod needs_mpi {
    use super::*;

    fn mpirun(ranks: usize, model: &Path, words: &str) -> Command {
        let mut command = Command::new("mpirun");
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ]);
        command.args(["-np", &ranks.to_string(), HEADSPAN]);
        with_arguments(command, model, words)
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn logits_have_the_bits_of_shared_memory() {
        let (model, (tokens, expected)) = (fixture("qwen3-16-heads"), expected("qwen3-16-heads"));
        for (strategy, ranks) in STRATEGIES.into_iter().zip([3, 3, 4, 2]) {
            let words = format!("logits {EXACT} --chunk 23 --parallel-strategy {strategy}");
            let over_mpi = logits(mpirun(ranks, &model, &words), &tokens);
            assert_close(&over_mpi, &expected, 1e-4, strategy);
            let threads = headspan(&model, &format!("{words} --ranks {ranks}"));
            assert_eq!(over_mpi, logits(threads, &tokens), "{strategy}");
        }
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn a_chat_prints_once_and_outwaits_the_deadline() {
        let model = talking_model();
        let words = "chat --timeout 3 --max-tokens 5 --parallel-strategy headwise";
        let mut chats = [mpirun(2, model.path(), words), headspan(model.path(), words)]
            .map(|mut command| command.spawn().unwrap());
        thread::sleep(Duration::from_secs(6));
        chats.iter_mut().for_each(|chat| type_in(chat, "One\nTwo\n"));
        let [over_mpi, alone] = chats.map(|chat| succeeded(chat.wait_with_output().unwrap()));
        assert_eq!(over_mpi, alone);
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn every_failure_names_its_cause() {
        for_each_failure(|model, words, cause| {
            assert_fails(&mut mpirun(2, model, words), 1, cause);
        });
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn ranks_that_differ_are_refused() {
        let words = "generate --tokens 1 --max-tokens 1";
        for (model, options, cause) in [
            ("qwen3-yarn", "", "model"),
            ("qwen3-tied", "--weights q8", "weights"),
            ("absent", "", "absent"),
        ] {
            let other = headspan(&fixture(model), &format!("{words} {options}"));
            let mut command = mpirun(1, &fixture("qwen3-tied"), words);
            assert_fails(
                command.args([":", "-np", "1", HEADSPAN]).args(other.get_args()),
                1,
                cause,
            );
        }
    }
}
