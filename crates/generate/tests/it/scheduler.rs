use std::collections::HashMap;
use std::panic::{RefUnwindSafe, UnwindSafe};

use headspan_generate::{
    Error, Event, FinishReason, Generator, Options, Prompt, Reply, RequestId, Scheduler,
    Speculation, TextFiles,
};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use crate::paged::{PAGE, Paged, VOCABULARY};
use crate::{assert_refused, options, seeded};

fn scheduler(model: Paged) -> Scheduler<Paged> {
    Scheduler::new(model, TextFiles::default())
}

/// Documents of different `topic`s differ from their first token on.
fn document(topic: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| (topic + at * (topic + 1) + at / 7) % VOCABULARY).collect()
}

fn at_most(tokens: usize) -> Options {
    options(|o| o.max_tokens = Some(tokens))
}

fn submit(
    scheduler: &mut Scheduler<Paged>,
    prompt: &[u32],
    options: &Options,
) -> Result<RequestId, Error> {
    scheduler.submit(scheduler.intake().replies(&[Prompt::Tokens(prompt.into())], options)?)
}

/// Takes a step, and files each reply that ends under its request and its choice.
fn step(scheduler: &mut Scheduler<Paged>, replies: &mut HashMap<(RequestId, usize), Reply>) {
    for update in scheduler.step().unwrap() {
        if let Event::Done { choice, reply, .. } = update.event.unwrap() {
            assert!(replies.insert((update.request, choice), reply).is_none());
        }
    }
}

fn drain(scheduler: &mut Scheduler<Paged>) -> HashMap<(RequestId, usize), Reply> {
    let mut replies = HashMap::new();
    for _ in 0..10_000 {
        step(scheduler, &mut replies);
        if scheduler.is_idle() {
            assert_eq!(scheduler.statistics().held_pages, 0);
            return replies;
        }
    }
    panic!("the scheduler is stuck: {:?}", scheduler.statistics());
}

fn reply(scheduler: &mut Scheduler<Paged>, prompt: &[u32], options: &Options) -> Reply {
    let request = submit(scheduler, prompt, options).unwrap();
    drain(scheduler).remove(&(request, 0)).unwrap()
}

/// With room for everything, nothing shared, whole prompts and no speculation.
fn alone(prompt: &[u32], options: &Options) -> Vec<Reply> {
    let mut model = Paged::new(1000);
    (model.capabilities.forks, model.capabilities.step_tokens) = (false, 1000);
    let mut generator = Generator::from(scheduler(model).with_speculation(Speculation::Off));
    generator.generate(&[Prompt::Tokens(prompt.into())], options).unwrap().replies().unwrap()
}

#[derive(Debug, Clone)]
struct Arrival {
    step: usize,
    cancelled_after: Option<usize>,
    prompt: Vec<u32>,
    options: Options,
}

prop_compose! {
    fn arrival()(
        step in 0..40usize,
        cancelled_after in prop::option::weighted(0.25, 0..12usize),
        (topic, shared) in (0..2u32, 0..60usize),
        own in prop::collection::vec(0..VOCABULARY, 1..12),
        (max_tokens, choices, seed) in (0..40usize, 1..3usize, any::<u64>()),
        [samples, penalises, logprobs] in any::<[bool; 3]>(),
        prompt_logprobs in prop::option::weighted(0.2, 0..3usize),
    ) -> Arrival {
        let mut options = at_most(max_tokens);
        (options.choices, options.seed) = (Some(choices), Some(seed));
        options.sampling.temperature = samples.then_some(0.7);
        options.sampling.frequency_penalty = penalises.then_some(0.1);
        (options.logprobs, options.prompt_logprobs) = (logprobs.then_some(2), prompt_logprobs);
        Arrival { step, cancelled_after, prompt: [document(topic, shared), own].concat(), options }
    }
}

#[test]
fn every_reply_equals_that_of_its_request_alone() {
    let machine = (14..30usize, 1..4usize, 1..7usize, 1..50usize, any::<(bool, bool)>());
    let case = (machine, prop::collection::vec(arrival(), 1..12));
    let seen = std::cell::Cell::new([0; 4]);
    let simulate =
        |((pages, pools, running, step_tokens, (forks, drafts)), arrivals): (_, Vec<Arrival>)| {
            let mut model = Paged::new(pages);
            let capabilities = &mut model.capabilities;
            (capabilities.pools, capabilities.step_tokens) = (pools, step_tokens);
            (capabilities.forks, model.running) = (forks, running);
            let mut scheduler = scheduler(model);
            if drafts {
                let mut draft = Paged::new(pages);
                draft.shake = 1.0;
                scheduler = scheduler.with_draft_model(draft);
            }

            let (mut requests, mut replies) = (vec![None; arrivals.len()], HashMap::new());
            for now in 0..60 {
                for (arrival, request) in arrivals.iter().zip(&mut requests) {
                    if arrival.step == now {
                        *request = Some(submit(&mut scheduler, &arrival.prompt, &arrival.options)?);
                    }
                    if arrival.cancelled_after.is_some_and(|steps| arrival.step + steps == now) {
                        scheduler.cancel(request.unwrap());
                    }
                }
                step(&mut scheduler, &mut replies);
            }
            replies.extend(drain(&mut scheduler));

            let result =
                |r: &Reply| (r.tokens.clone(), r.logprobs.clone(), r.prompt_logprobs.clone());
            for (arrival, request) in arrivals.iter().zip(requests) {
                for (choice, expected) in
                    alone(&arrival.prompt, &arrival.options).iter().enumerate()
                {
                    match replies.get(&(request.unwrap(), choice)) {
                        Some(reply) => prop_assert_eq!(result(reply), result(expected)),
                        None => prop_assert!(arrival.cancelled_after.is_some()),
                    }
                }
            }
            let totals = scheduler.statistics();
            let in_model =
                |model: &Paged| (0..pools).map(|pool| model.pages_in(pool)).sum::<usize>();
            prop_assert_eq!(in_model(scheduler.model()), totals.cached_pages);
            prop_assert_eq!(in_model(scheduler.clear()?), 0);
            let rejected = totals.drafted_tokens - totals.accepted_tokens;
            let counts =
                [totals.preemptions, totals.cached_tokens, totals.accepted_tokens, rejected];
            seen.set(std::array::from_fn(|index| seen.get()[index] + counts[index]));
            Ok(())
        };
    TestRunner::new(seeded()).run(&case, simulate).unwrap();
    assert!(seen.get().iter().all(|&count| count >= 10), "too tame: {:?}", seen.get());
}

#[test]
fn questions_that_arrive_together_compute_their_document_once() {
    let mut scheduler = scheduler(Paged::new(100));
    for question in 0..3 {
        submit(&mut scheduler, &[document(0, 200), vec![question; 5]].concat(), &at_most(1))
            .unwrap();
    }
    assert_eq!(drain(&mut scheduler).len(), 3);
    assert_eq!(scheduler.model().tokens_fed, 200 + 3 * 5);
    assert_eq!(scheduler.statistics().cached_pages, 200 / PAGE + 3);
}

#[test]
fn a_shorter_prompt_leaves_the_longer_one_cached() {
    let mut scheduler = scheduler(Paged::new(100));
    for (len, cached) in [(300, 0), (128, 127), (300, 299)] {
        let warm = reply(&mut scheduler, &document(0, len), &at_most(5));
        assert_eq!(warm.tokens, alone(&document(0, len), &at_most(5))[0].tokens);
        assert_eq!(warm.cached_tokens, cached);
    }
}

#[test]
fn the_least_recently_used_pages_go_first() {
    let mut scheduler = scheduler(Paged::new(25));
    let mut cached = |topic| reply(&mut scheduler, &document(topic, 80), &at_most(1)).cached_tokens;
    // The third document needs half of the second's pages.
    assert_eq!([0, 1, 0, 2, 0, 1].map(&mut cached), [0, 0, 79, 0, 79, 40]);
}

#[test]
fn a_small_cache_pre_empts_and_refuses_only_what_can_never_fit() {
    let mut scheduler = scheduler(Paged::new(512 / PAGE));
    let requests = [0, 1].map(|topic| submit(&mut scheduler, &document(topic, 100), &at_most(300)));
    for (prompt, reply) in [(600, 1), (100, 501)] {
        let refusal = submit(&mut scheduler, &document(2, prompt), &at_most(reply));
        assert_refused(refusal, "600 tokens are more than the 512");
    }
    let replies = drain(&mut scheduler);
    for (topic, request) in (0..).zip(requests) {
        let expected = &alone(&document(topic, 100), &at_most(300))[0];
        assert_eq!(replies[&(request.unwrap(), 0)].tokens, expected.tokens);
    }
    assert!(scheduler.statistics().preemptions > 0);
    let open_ended = reply(&mut scheduler, &document(0, 500), &Options::default());
    assert_eq!((open_ended.tokens.len(), open_ended.finish_reason), (13, FinishReason::Length));
}

#[test]
fn a_reply_flows_beside_a_long_prompt() {
    let mut scheduler = scheduler(Paged::new(200));
    let first = submit(&mut scheduler, &[1], &at_most(900)).unwrap();
    scheduler.step().unwrap();
    submit(&mut scheduler, &document(0, 400), &at_most(1)).unwrap();
    for _ in 0..10 {
        let updates = scheduler.step().unwrap();
        assert!(!updates.is_empty() && updates.iter().all(|update| update.request == first));
    }
}

#[test]
fn a_batch_is_spread_over_the_pools() {
    let mut model = Paged::new(100);
    model.capabilities.pools = 3;
    let mut scheduler = scheduler(model);
    for topic in 0..3 {
        submit(&mut scheduler, &document(topic, 40), &at_most(1)).unwrap();
    }
    scheduler.step().unwrap();
    assert_eq!([0, 1, 2].map(|pool| scheduler.model().pages_in(pool)), [40 / PAGE; 3]);
}

#[test]
fn speculation_saves_steps_where_it_guesses_well_and_backs_off_elsewhere() {
    let rates = |scheduler: Scheduler<Paged>, options: &Options| {
        let reply = reply(&mut { scheduler }, &[1, 2], options);
        assert_eq!(reply.tokens, alone(&[1, 2], options)[0].tokens);
        [reply.drafted_tokens, reply.accepted_tokens].map(|tokens| tokens as f32 / 300.0)
    };
    let new = || scheduler(Paged::new(100));
    let drafting = |shake| {
        let mut draft = Paged::new(100);
        draft.shake = shake;
        new().with_speculation(Speculation::Off).with_draft_model(draft)
    };
    let (mut repeating, mut random) = (at_most(300), at_most(300));
    repeating.logit_bias = vec![(3, 100.0)];
    (random.seed, random.sampling.temperature) = (Some(1), Some(5.0));

    assert!(rates(new(), &repeating)[1] > 0.8);
    assert!(rates(new(), &random)[0] < 0.05);
    assert_eq!(rates(new().with_speculation(Speculation::Off), &repeating), [0.0; 2]);
    let [drafted, accepted] = rates(drafting(0.0), &random);
    assert!(drafted == accepted && accepted > 0.8, "{drafted} {accepted}");
    assert!(rates(drafting(1000.0), &random)[0] < 0.2);
}

#[test]
fn a_failed_step_ends_every_request_and_spoils_no_later_one() {
    let mut model = Paged::new(100);
    model.fails_at = Some(60);
    let (mut scheduler, prompt) = (scheduler(model), document(0, 100));
    submit(&mut scheduler, &prompt, &at_most(5)).unwrap();
    scheduler.step().unwrap();
    assert!(scheduler.step().is_err() && scheduler.is_idle());
    let again = reply(&mut scheduler, &prompt, &at_most(5));
    assert_eq!((again.cached_tokens, &again.tokens), (0, &alone(&prompt, &at_most(5))[0].tokens));
}

#[test]
fn a_generator_keeps_the_auto_traits_of_its_model() {
    fn has_them<T: Send + Sync + UnwindSafe + RefUnwindSafe>() {}
    has_them::<Generator<()>>();
}
