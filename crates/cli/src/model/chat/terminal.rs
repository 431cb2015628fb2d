//! The terminal while the editor is not reading it, and Ctrl-C.
//!
//! Left to itself, a terminal would cut what is pasted during a reply at 4,095 bytes, and hand it
//! over as separate lines.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use libc::STDIN_FILENO;

use crate::signals::{self, Fate};

const MARK_PASTES: &str = "\x1b[?2004h";
/// Ends that, and any dimming.
const PLAIN: &str = "\x1b[?2004l\x1b[22m";
/// A paste has ended when nothing has come for this long.
const PASTE_GAP: Duration = Duration::from_millis(50);

/// What a signal handler needs to give the terminal back.
static FOUND: OnceLock<Found> = OnceLock::new();

struct Found {
    mode: libc::termios,
    screen: OwnedFd,
}

impl Found {
    fn write(&self, codes: &str) {
        // SAFETY: the text has this length. A terminal that has gone needs no codes.
        unsafe { libc::write(self.screen.as_raw_fd(), codes.as_ptr().cast(), codes.len()) };
    }

    /// Makes only async-signal-safe calls.
    fn restore(&self) {
        self.write(PLAIN);
        // SAFETY: the mode is one that the terminal gave.
        unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, &self.mode) };
    }
}

/// Keeps what is typed ahead for the editor, unseen and uncut, until it is dropped.
pub(super) struct Terminal(&'static Found);

impl Terminal {
    /// `None` unless standard input is a terminal, and there is a way to write to it.
    pub(super) fn hold() -> Option<Self> {
        let mut mode = MaybeUninit::uninit();
        // SAFETY: the call fills the mode, or fails.
        let mut mode = unsafe {
            (libc::tcgetattr(STDIN_FILENO, mode.as_mut_ptr()) == 0).then(|| mode.assume_init())?
        };
        let screen = match io::stdout() {
            stdout if stdout.is_terminal() => stdout.as_fd().try_clone_to_owned().ok()?,
            _ => File::options().write(true).open("/dev/tty").ok()?.into(),
        };
        let terminal = Self(FOUND.get_or_init(|| Found { mode, screen }));
        signals::intercept(before_dying);
        mode.c_lflag &= !(libc::ICANON | libc::ECHO);
        (mode.c_cc[libc::VMIN], mode.c_cc[libc::VTIME]) = (1, 0);
        // SAFETY: the mode is the terminal's own, but for those settings.
        unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, &mode) };
        terminal.mark_pastes();
        Some(terminal)
    }

    /// Has the terminal bracket what is pasted. The editor turns that off after each line.
    pub(super) fn mark_pastes(&self) {
        self.0.write(MARK_PASTES);
    }

    /// Drops what has come, and what still comes of a long paste.
    pub(super) fn discard_input(&self) {
        let mut waiting: c_int = 1;
        while waiting > 0 {
            // SAFETY: neither call has a precondition, and the second writes one integer.
            unsafe {
                libc::tcflush(STDIN_FILENO, libc::TCIFLUSH);
                thread::sleep(PASTE_GAP);
                waiting = 0;
                libc::ioctl(STDIN_FILENO, libc::FIONREAD, &raw mut waiting);
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.0.restore();
    }
}

/// What Ctrl-C does now.
static INTERRUPT: AtomicU8 = AtomicU8::new(ENDS);
const ENDS: u8 = 0;
const STOPS: u8 = 1;
const HAS_STOPPED: u8 = 2;

/// While this lives, Ctrl-C asks to stop. A second one ends the program, as a way out of a long
/// prompt.
pub(super) struct Interrupt(());

impl Interrupt {
    pub(super) fn catch(is_wanted: bool) -> Self {
        if is_wanted {
            signals::intercept(before_dying);
            INTERRUPT.store(STOPS, SeqCst);
        }
        Self(())
    }

    pub(super) fn is_asked(&self) -> bool {
        INTERRUPT.load(SeqCst) == HAS_STOPPED
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        INTERRUPT.store(ENDS, SeqCst);
    }
}

fn before_dying(signal: c_int) -> Fate {
    if signal == libc::SIGINT
        && INTERRUPT.compare_exchange(STOPS, HAS_STOPPED, SeqCst, SeqCst).is_ok()
    {
        return Fate::Live;
    }
    FOUND.get().into_iter().for_each(Found::restore);
    Fate::Die
}
