//! `chat`, typed into a pseudo-terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use serde_json::Value;
use tempfile::TempDir;

use crate::{HEADSPAN, talking_model};

/// How the editor draws an empty prompt.
const PROMPT: &str = "> \r\x1b[2C";

struct Session {
    child: Child,
    keyboard: File,
    output: Receiver<String>,
    unread: String,
    model: TempDir,
}

impl Session {
    fn start(model: TempDir, words: &str) -> Self {
        let (mut master, mut slave) = (0, 0);
        // SAFETY: the call gives two new descriptors, which the files then own.
        let (keyboard, terminal) = unsafe {
            let (name, mode, size) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
            assert_eq!(libc::openpty(&mut master, &mut slave, name, mode, size), 0);
            (File::from_raw_fd(master), File::from_raw_fd(slave))
        };
        let end = || Stdio::from(terminal.try_clone().unwrap());
        let mut command = Command::new(HEADSPAN);
        command.args(["chat", "--threads", "1", "--model", "."]).args(words.split(' '));
        command.env("TERM", "xterm").env("HEADSPAN_HISTORY", "history").env_remove("NO_COLOR");
        command.current_dir(&model).stdin(end()).stdout(end()).stderr(end());
        // SAFETY: the calls are async-signal-safe. They make Ctrl-C reach the child, even if the
        // tests are a shell's background job, which ignores it.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY as _, 0);
                Ok(())
            })
        };
        let (mut screen, (sender, output)) = (keyboard.try_clone().unwrap(), channel());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = screen.read(&mut bytes) {
                drop(sender.send(String::from_utf8_lossy(&bytes[..len]).into_owned()));
            }
        });
        let child = command.spawn().unwrap();
        let mut session = Self { child, keyboard, output, unread: String::new(), model };
        session.until(PROMPT);
        session
    }

    /// What appears up to the end of `text`.
    #[track_caller]
    fn until(&mut self, text: &str) -> String {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            if let Some(at) = self.unread.find(text) {
                return self.unread.drain(..at + text.len()).collect();
            }
            let left = deadline.checked_duration_since(Instant::now());
            let Some(more) = left.and_then(|left| self.output.recv_timeout(left).ok()) else {
                drop(self.child.kill());
                panic!("no {text:?} in {:?}", self.unread);
            };
            self.unread += &more;
        }
    }

    /// Types `keys`, and gives what appears up to `answer` and from there to the next prompt.
    #[track_caller]
    fn press(&mut self, keys: impl AsRef<[u8]>, answer: &str) -> String {
        self.keyboard.write_all(keys.as_ref()).unwrap();
        self.until(answer) + &self.until(PROMPT)
    }

    /// Types `keys`, and gives the text that the model then saw. This needs `--json`.
    #[track_caller]
    fn prompt_after(&mut self, keys: impl AsRef<[u8]>) -> String {
        let shown = self.press(keys, "[prompt: ");
        let line = shown[shown.find("{\"").unwrap()..].lines().next().unwrap();
        let record: Value = serde_json::from_str(line).unwrap();
        let letters: Vec<_> = (' '..='~').chain(['\n']).collect();
        let ids = record["prompt_tokens"].as_array().unwrap().iter();
        ids.map(|id| letters[id.as_u64().unwrap() as usize]).collect()
    }

    fn end(mut self) -> TempDir {
        self.keyboard.write_all(b"\x04").unwrap();
        assert!(self.child.wait().unwrap().success());
        // SAFETY: zeros are a valid mode, which the call fills.
        let mode = unsafe {
            let mut mode: libc::termios = mem::zeroed();
            assert_eq!(libc::tcgetattr(self.keyboard.as_raw_fd(), &mut mode), 0);
            mode.c_lflag
        };
        assert_eq!(mode & (libc::ICANON | libc::ECHO), libc::ICANON | libc::ECHO);
        self.model
    }
}

fn pasted(text: &str) -> String {
    format!("\x1b[200~{text}\x1b[201~\r")
}

#[test]
fn lines_are_edited_pasted_and_remembered() {
    let mut chat = Session::start(talking_model(), "--json --max-tokens 1");
    assert_eq!(chat.prompt_after("ac\x1b[Db\r"), "abc;");
    assert_eq!(chat.prompt_after(pasted("one\rtwo\rthree")), "abc;one\ntwo\nthree;");
    chat.press("/undo\r", "forgotten");
    chat.press(b"caf\xe9 au lait\r", "not UTF-8");
    chat.press("never mind\x03", "Ctrl-D");
    chat.press("/hlep\r", "no command");
    chat.press("/file absent\r", "no such file");
    chat.press("/file .\r", "not an ordinary file");
    fs::write(chat.model.path().join("a note.txt"), "\u{feff}note\r\n").unwrap();
    chat.press("/file a note.txt\r", "goes before");
    assert_eq!(chat.prompt_after("why\\\rso\r"), "abc;note\n\nwhy\nso;");

    let mut chat = Session::start(chat.end(), "--json --max-tokens 1");
    assert_eq!(chat.prompt_after("\x1b[A\r"), "why\nso;");
    chat.end();
}

#[test]
fn ctrl_c_ends_only_the_reply_and_reasoning_is_dimmed() {
    let mut chat = Session::start(talking_model(), "--seed 1");
    chat.press("/think on\r", "thinking is on");
    chat.keyboard.write_all(b"Go on\r").unwrap();
    chat.until("\x1b[2m");
    chat.press("\x03", "[stopped]");
    chat.press("/help\r", "Start afresh");
    chat.end();
}

#[test]
fn a_full_context_loses_its_oldest_turns_but_not_to_a_message_that_never_fits() {
    let mut chat = Session::start(talking_model(), "--json --max-tokens 1 --context 20");
    chat.prompt_after("first\r");
    chat.prompt_after("second\r");
    // The count shows that the line came whole.
    chat.press(pasted(&"0123456789".repeat(1000)), "refused: the prompt has 10001 tokens");
    assert_eq!(chat.prompt_after("3\r"), "first;second;3;");
    assert_eq!(chat.prompt_after("the fourth\r"), "3;the fourth;");
    chat.end();
}

#[test]
#[cfg(feature = "mpi")]
#[ignore = "needs mpirun"]
fn needs_mpi_a_chat_prompts_and_survives_a_refusal() {
    let model = talking_model();
    fs::write(model.path().join("typed"), b"far too long a message for that\ncaf\xe9\nhi\n")
        .unwrap();
    let output = Command::new("timeout")
        .args(["120", "mpirun", "-n", "2", HEADSPAN, "chat", "--model", "."])
        .args(["--json", "--max-tokens", "1", "--context", "20"])
        .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
        .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
        .current_dir(&model)
        .stdin(File::open(model.path().join("typed")).unwrap())
        .output()
        .unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{messages}");
    assert!(messages.contains("> warning: the message is refused"), "{messages}");
    assert!(messages.contains("> warning: the line is refused"), "{messages}");
    assert_eq!(String::from_utf8_lossy(&output.stdout).lines().count(), 1);
}
