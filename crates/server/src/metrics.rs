//! `/metrics`, under the names that vLLM's dashboards and Kubernetes' autoscalers read.

use std::collections::HashMap;
use std::fmt;
use std::time::Instant;

use headspan_engine::SharedEngine;
use headspan_engine::text::Event;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::Api;
use crate::wire::finish_reason;

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) struct Metrics {
    registry: Registry,
    observed: Observed,
}

/// What only the events of requests can tell.
#[derive(Clone)]
struct Observed {
    successes: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
    between_tokens: Histogram,
    whole: Histogram,
    queue: Histogram,
}

impl Metrics {
    pub(crate) fn new(api: &Api) -> Self {
        let mut registry =
            Registry::with_labels([("model_name".into(), api.model.clone().into())].into_iter());
        let mut seconds = |name: &str, help: &str| {
            // From a millisecond to over half an hour.
            let histogram = Histogram::new(exponential_buckets(0.001, 2.0, 22));
            registry.register(format!("vllm:{name}_seconds"), help, histogram.clone());
            histogram
        };
        let observed = Observed {
            successes: Family::default(),
            first_token: seconds("time_to_first_token", "From a request to a reply's first token"),
            between_tokens: seconds("inter_token_latency", "From a token to the next"),
            whole: seconds("e2e_request_latency", "From a request to the end of a reply"),
            queue: seconds("request_queue_time", "The wait before a reply starts"),
        };
        for reason in ["stop", "length"] {
            drop(observed.successes.get_or_create(&[("finished_reason", reason)]));
        }
        registry.register("vllm:request_success", "Finished replies", observed.successes.clone());
        registry.register_collector(Box::new(EngineStatistics(api.engine.clone())));
        Self { registry, observed }
    }

    pub(crate) fn text(&self) -> String {
        let mut page = String::new();
        text::encode(&mut page, &self.registry).expect("a string takes any text");
        page
    }

    /// Times the events of one request. It runs where they are made, so a slow client changes nothing.
    pub(crate) fn observer(&self, arrived: Instant) -> impl FnMut(&Event) + Send + use<> {
        let (observed, mut last_tokens) = (self.observed.clone(), HashMap::new());
        move |event| {
            let now = Instant::now();
            let since = |then: Instant| (now - then).as_secs_f64();
            let reason = match event {
                Event::Token { prompt, choice, .. } => {
                    return match last_tokens.insert((*prompt, *choice), now) {
                        Some(last) => observed.between_tokens.observe(since(last)),
                        None => observed.first_token.observe(since(arrived)),
                    };
                }
                Event::Done { reply, .. } => {
                    observed.queue.observe(reply.queue_time.as_secs_f64());
                    finish_reason(reply.finish_reason)
                }
                Event::Embedding { .. } => "stop",
                _ => return,
            };
            observed.whole.observe(since(arrived));
            observed.successes.get_or_create(&[("finished_reason", reason)]).inc();
        }
    }
}

/// What the scheduler counts itself, read at each scrape.
#[derive(Debug)]
struct EngineStatistics(SharedEngine);

impl Collector for EngineStatistics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let now = self.0.statistics();
        let usage = now.held_pages as f64 / now.pages.max(1) as f64;
        for (name, help, value) in [
            ("vllm:num_requests_waiting", "Replies in the queue.", now.waiting as f64),
            ("vllm:num_requests_running", "Replies being computed.", now.running as f64),
            ("vllm:kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", usage),
        ] {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        let help = "The tokens in a page of the KV cache, and the number of pages.";
        let labels = [("block_size", now.page_tokens as u64), ("num_gpu_blocks", now.pages as u64)];
        let mut info =
            encoder.encode_descriptor("vllm:cache_config_info", help, None, MetricType::Gauge)?;
        info.encode_family(&labels)?.encode_gauge(&1.0)?;
        for (name, help, value) in [
            ("vllm:prompt_tokens", "Tokens of prompts.", now.prompt_tokens),
            ("vllm:generation_tokens", "Tokens of replies.", now.generated_tokens),
            (
                "vllm:prefix_cache_queries",
                "Prompt tokens looked up in the cache.",
                now.prompt_tokens,
            ),
            ("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", now.cached_tokens),
            ("vllm:num_preemptions", "Times that a reply gave up its cache.", now.preemptions),
            ("vllm:spec_decode_num_draft_tokens", "Tokens drafted.", now.drafted_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens kept.", now.accepted_tokens),
        ] {
            let counter = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            ConstCounter::new(value).encode(counter)?;
        }
        Ok(())
    }
}
