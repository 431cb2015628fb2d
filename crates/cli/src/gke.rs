//! `headspan gke`: GPUDirect-TCPX and TCPXO on GKE Autopilot.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::TypedValueParser;
use clap::{Args, CommandFactory, Subcommand};
use headspan_gke::{Checker, Finding, Job, Setup, Severity, Stack, Verifier};
use serde::Serialize;

use crate::exit::usage;
use crate::output_file::OutputFile;
use crate::strategy::one_of;
use crate::{input, output, size};

/// Millions of lines of `NCCL_DEBUG=INFO`.
const MAX_LOG_BYTES: usize = 256 << 20;

pub(crate) const EXAMPLES: &str = "\
Examples:
  headspan gke setup --stack tcpxo --project my-project --region us-central1 --cluster a3 --prefix a3
  headspan gke job --stack tcpxo --nodes 2 --zone us-central1-c --image example.com/headspan:1 > job.yaml
  headspan gke check job.yaml
  kubectl logs job/headspan-launcher | headspan gke verify -";

const SETUP_EXAMPLE: &str = "\
Example:
  headspan gke setup --stack tcpxo --project my-project --region us-central1 --cluster a3 --prefix a3
  gke-setup/setup.sh";

const JOB_EXAMPLES: &str = "\
Examples:
  headspan gke job --stack tcpxo --nodes 2 --zone us-central1-c --image \"$IMAGE\" | kubectl apply -f -
  headspan gke job --stack tcpxo --nodes 2 --zone us-central1-c --image \"$IMAGE\" --token-secret hub \\
    -- headspan generate --device cuda --model Qwen/Qwen3-32B \"Why is the sky blue?\"";

const CHECK_EXAMPLES: &str = "\
Examples:
  headspan gke check job.yaml
  kubectl get mpijob headspan -o yaml | headspan gke check -

The exit status is 1 if there is an error, and 0 if there are only warnings.";

const VERIFY_EXAMPLES: &str = "\
Examples:
  kubectl logs job/headspan-launcher | headspan gke verify -
  headspan gke verify --stack tcpx --min-percent 90 --min-size 128M all_gather.log";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write the scripts that create and delete a cluster and its networks
    #[command(after_help = SETUP_EXAMPLE)]
    Setup(Box<SetupArgs>),
    /// Print an MPIJob with 8 ranks a node
    #[command(after_help = JOB_EXAMPLES)]
    Job(Box<JobArgs>),
    /// Find what keeps a manifest from using GPUDirect
    #[command(after_help = CHECK_EXAMPLES)]
    Check(CheckArgs),
    /// Compare an all-gather log with Google's published bandwidth
    #[command(after_help = VERIFY_EXAMPLES)]
    Verify(VerifyArgs),
}

#[derive(Args)]
pub(crate) struct SetupArgs {
    /// tcpx for A3 High machines, tcpxo for A3 Mega
    #[arg(long, value_parser = stack())]
    stack: Stack,
    /// The Google Cloud project's id
    #[arg(long)]
    project: String,
    /// The region of the cluster and the subnets
    #[arg(long)]
    region: String,
    /// The cluster's name
    #[arg(long)]
    cluster: String,
    /// What the names of the VPCs, subnets and firewall rules start with
    #[arg(long)]
    prefix: String,
    /// The GKE version, as MAJOR.MINOR.PATCH-gke.N [default: the region's]
    #[arg(long, visible_alias = "cluster-version", value_name = "VERSION")]
    gke_version: Option<String>,
    /// One range for each GPU interface, separated by commas [default: 192.168.N.0/24]
    #[arg(long, value_delimiter = ',', value_name = "RANGES")]
    subnet_ranges: Option<Vec<String>>,
    /// The addresses that the firewall rules admit
    #[arg(long, default_value = Setup::DEFAULT_SOURCE_RANGE, value_name = "RANGE")]
    source_range: String,
    /// The revision of Google's installer and injector manifests
    #[arg(long, default_value = Setup::DEFAULT_REVISION)]
    revision: String,
    /// The folder for setup.sh, networks.yaml and teardown.sh
    #[arg(long, default_value = "gke-setup", value_name = "FOLDER")]
    output: PathBuf,
    /// Replace files in that folder that differ
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
pub(crate) struct JobArgs {
    /// tcpx for A3 High machines, tcpxo for A3 Mega
    #[arg(long, value_parser = stack())]
    stack: Stack,
    /// How many nodes, each with 8 GPUs
    #[arg(long, value_name = "N")]
    nodes: u32,
    /// An image with Open MPI, sshd and the program, as crates/gke/Dockerfile builds
    #[arg(long)]
    image: String,
    /// The job's name
    #[arg(long, default_value = Job::DEFAULT_NAME)]
    name: String,
    /// The job's namespace [default: kubectl's current one]
    #[arg(long)]
    namespace: Option<String>,
    /// Keep the nodes in this zone
    #[arg(long)]
    zone: Option<String>,
    /// Place the nodes close together, in a group of this name
    #[arg(long, value_name = "NAME")]
    placement_group: Option<String>,
    /// Use spot nodes
    #[arg(long)]
    spot: bool,
    /// The NCCL plugin that the cluster has, which decides the variables [default: that of `gke setup`]
    #[arg(long, value_name = "TAG")]
    plugin_tag: Option<String>,
    /// The sidecar's tag [default: the one released with the plugin]
    #[arg(long, value_name = "TAG")]
    sidecar_tag: Option<String>,
    /// Mount this PersistentVolumeClaim at /models, and keep the hub cache there
    #[arg(long, value_name = "CLAIM")]
    model_volume: Option<String>,
    /// The name of the Secret that holds the hub token
    #[arg(long, value_name = "NAME")]
    token_secret: Option<String>,
    /// The token's key in that Secret
    #[arg(long, default_value = Job::DEFAULT_TOKEN_KEY, value_name = "KEY", requires = "token_secret")]
    token_key: String,
    /// A further variable for the ranks; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// The port of the image's sshd
    #[arg(long, default_value_t = Job::DEFAULT_SSH_PORT, value_name = "PORT")]
    ssh_port: u16,
    /// What each rank runs; `headspan` may be left out [default: bench collective all_gather on NCCL]
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct CheckArgs {
    /// Manifests in YAML or JSON; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Hold every GPU pod against this stack [default: each pod's own]
    #[arg(long, value_parser = stack())]
    stack: Option<Stack>,
    /// The NCCL plugin that the cluster has [default: what the file says, else that of `gke setup`]
    #[arg(long, value_name = "TAG")]
    plugin_tag: Option<String>,
    /// Print one JSON object for each finding
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub(crate) struct VerifyArgs {
    /// The output of `bench collective all_gather` or of all_gather_perf; - is standard input
    log: PathBuf,
    /// The stack whose figures to use [default: the one that NCCL names in the log]
    #[arg(long, value_parser = stack())]
    stack: Option<Stack>,
    /// The share of the published bandwidth that every judged size must reach
    #[arg(long, default_value_t = Verifier::default().min_percent, value_name = "PERCENT")]
    min_percent: f64,
    /// The smallest size to compare, in K, M or G of 1024; at 1M, sizes under 512M only warn
    #[arg(long, default_value = "1M", value_name = "SIZE", value_parser = size::parse)]
    min_size: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn stack() -> impl TypedValueParser<Value = Stack> {
    one_of(&Stack::ALL.iter().map(|stack| stack.name()).collect::<Vec<_>>())
}

fn variable(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Setup(args) => setup(*args),
        Command::Job(args) => job(*args),
        Command::Check(args) => check(args),
        Command::Verify(args) => verify(&args),
    }
}

fn setup(args: SetupArgs) -> Result<()> {
    let mut setup = Setup::new(args.stack, args.project, args.region, args.cluster, args.prefix);
    setup.gke_version = args.gke_version;
    setup.subnet_ranges = args.subnet_ranges.unwrap_or(setup.subnet_ranges);
    setup.source_range = args.source_range;
    setup.revision = args.revision;
    let generated = setup.files().map_err(usage)?;
    generated.warnings.iter().for_each(output::warn);

    let folder = &args.output;
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let (mut drafts, mut listing) = (Vec::new(), String::new());
    for file in &generated.files {
        let path = folder.join(file.name);
        // An earlier teardown script may be the only record of what another cluster consists of.
        ensure!(
            args.force || !fs::read(&path).is_ok_and(|old| old != file.text.as_bytes()),
            "{} exists and differs: choose another --output, or pass --force",
            path.display()
        );
        let mut draft = OutputFile::create(&path)?;
        draft.write_all(file.text.as_bytes())?;
        if file.executable {
            draft.make_executable()?;
        }
        drafts.push(draft);
        listing += &format!("{}\n", path.display());
    }
    // Whoever has setup.sh must also have what it reads, and what undoes it.
    drafts.reverse();
    OutputFile::commit_all(drafts)?;
    output::text(listing)?;
    output::note("Nothing has been created in the cloud yet: read setup.sh, then run it.");
    Ok(())
}

fn job(args: JobArgs) -> Result<()> {
    let mut job = Job::new(args.stack, args.nodes, args.image);
    job.name = args.name;
    job.namespace = args.namespace;
    job.zone = args.zone;
    job.placement_group = args.placement_group;
    job.spot = args.spot;
    job.plugin_tag = args.plugin_tag;
    job.sidecar_tag = args.sidecar_tag;
    job.model_volume = args.model_volume;
    job.token_secret = args.token_secret;
    job.token_key = args.token_key;
    job.env = args.env;
    job.ssh_port = args.ssh_port;
    job.command = args.command;
    if job.command.first().is_some_and(|word| crate::Cli::command().find_subcommand(word).is_some())
    {
        job.command.insert(0, "headspan".into());
    }
    let manifest = job.manifest().map_err(usage)?;
    if job.nodes > 1 && job.zone.is_none() && job.placement_group.is_none() {
        output::warn("without --zone or --placement-group, the nodes may land in different zones");
    }
    output::text(manifest)
}

fn check(args: CheckArgs) -> Result<()> {
    #[derive(Serialize)]
    struct Located<'a> {
        file: &'a str,
        #[serde(flatten)]
        finding: &'a Finding,
    }

    let mut checker = Checker::default();
    checker.stack = args.stack;
    checker.plugin_tag = args.plugin_tag;
    let (mut errors, mut warnings, mut printed) = (0, 0, Ok(()));
    for path in &args.files {
        let report = checker.check(&input::read_text(path, Checker::MAX_BYTES)?);
        let file = input::name(path);
        errors += report.count(Severity::Error);
        warnings += report.count(Severity::Warning);
        printed = printed.and_then(|()| {
            if args.json {
                let mut located =
                    report.findings.iter().map(|finding| Located { file: &file, finding });
                return located.try_for_each(|finding| output::json(&finding));
            }
            report.checked.iter().try_for_each(|pod| {
                let (object, stack, plugin) = (&pod.object, pod.stack, &pod.plugin_tag);
                output::line(format_args!("{file}: checked {object} for {stack}, plugin {plugin}"))
            })?;
            report
                .findings
                .iter()
                .try_for_each(|finding| output::line(format_args!("{file}:{finding}")))
        });
    }
    // A closed pipe counts as success, so the errors come first.
    ensure!(errors == 0, "found {} and {}", counted(errors, "error"), counted(warnings, "warning"));
    output::note(format_args!(
        "No errors, {}. Only `kubectl apply --dry-run=server` on a pod shows whether Autopilot admits it.",
        counted(warnings, "warning")
    ));
    printed
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn verify(args: &VerifyArgs) -> Result<()> {
    let mut verifier = Verifier::default();
    verifier.stack = args.stack;
    verifier.min_percent = args.min_percent;
    verifier.min_size = args.min_size as u64;
    let verdict = verifier.verify(&input::read_text(&args.log, MAX_LOG_BYTES)?).map_err(usage)?;
    let printed = if args.json { output::json(&verdict) } else { output::line(&verdict) };
    ensure!(verdict.passed, "the log did not pass");
    printed
}
