use std::time::{Duration, Instant};

/// A longer gap between two looks at the clock means that the waiter itself was not running.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// The time limit of one wait, which looks at it several times a second.
///
/// Time for which the waiter was suspended does not count, so a job survives Ctrl-Z and `fg`.
#[derive(Debug)]
pub struct Deadline {
    timeout: Duration,
    waited: Duration,
    looked: Instant,
}

impl Deadline {
    /// Starts the clock.
    pub fn after(timeout: Duration) -> Self {
        Self { timeout, waited: Duration::ZERO, looked: Instant::now() }
    }

    /// Looks at the clock, and returns the time waited so far unless that is too long.
    pub fn waited(&mut self) -> Option<Duration> {
        self.waited_until(Instant::now())
    }

    fn waited_until(&mut self, now: Instant) -> Option<Duration> {
        self.waited += (now - self.looked).min(LONGEST_GAP);
        self.looked = now;
        (self.waited <= self.timeout).then_some(self.waited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_does_not_use_up_the_time() {
        let mut deadline = Deadline::after(Duration::from_secs(2));
        let resumed = deadline.looked + Duration::from_secs(3600);
        assert_eq!(deadline.waited_until(resumed), Some(LONGEST_GAP));
        assert!(deadline.waited_until(resumed + Duration::from_millis(900)).is_some());
        assert_eq!(deadline.waited_until(resumed + Duration::from_millis(1100)), None);
    }
}
