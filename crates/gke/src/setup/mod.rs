//! Generates the files that build a cluster and remove it again.

use ipnet::Ipv4Net;
use serde_json::json;

use crate::stack::{self, NETWORK_GROUP, upstream};
use crate::{Error, Result, Stack, names, yaml};

/// Compute Engine's smallest subnet.
const LONGEST_PREFIX: u8 = 29;
const LONGEST_CLUSTER_NAME: usize = 40;

/// An Autopilot cluster with its networks, Google's installers and the MPI operator.
///
/// `setup.sh` creates a VPC, a subnet and a firewall rule for each GPU interface, and the cluster.
/// It then applies `networks.yaml`, whose networks are `vpc1`, `vpc2` and so on, Google's NCCL
/// installer and device injector, and the MPI operator. `teardown.sh` deletes all this in reverse.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Setup {
    /// The stack to build for.
    pub stack: Stack,
    /// The Google Cloud project's id.
    pub project: String,
    /// The region of the cluster and the subnets.
    pub region: String,
    /// The cluster's name.
    pub cluster: String,
    /// What the names of the VPCs, subnets and firewall rules start with.
    pub prefix: String,
    /// The GKE version, as `MAJOR.MINOR.PATCH-gke.N`; by default the region's.
    pub gke_version: Option<String>,
    /// One address range for each GPU interface; `192.168.N.0/24` by default.
    pub subnet_ranges: Vec<String>,
    /// The addresses that the firewall rules admit, which must cover the subnets.
    pub source_range: String,
    /// The revision of Google's installer and injector manifests.
    pub revision: String,
}

/// What [`Setup::files`] generates.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SetupFiles {
    /// `setup.sh`, `networks.yaml` and `teardown.sh`, which belong in one folder.
    pub files: Vec<SetupFile>,
    /// Choices that are legal but doubtful.
    pub warnings: Vec<String>,
}

/// A generated file.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SetupFile {
    /// Its name, without a folder.
    pub name: &'static str,
    /// Its contents.
    pub text: String,
    /// Whether it is a script.
    pub executable: bool,
}

impl Setup {
    /// The default [`source_range`](Self::source_range).
    pub const DEFAULT_SOURCE_RANGE: &str = "192.168.0.0/16";
    /// The default [`revision`](Self::revision): the one that [`Job`](crate::Job)'s defaults fit.
    pub const DEFAULT_REVISION: &str = upstream::REVISION;

    /// A setup with the default version and address ranges.
    pub fn new(
        stack: Stack,
        project: impl Into<String>,
        region: impl Into<String>,
        cluster: impl Into<String>,
        prefix: impl Into<String>,
    ) -> Self {
        Self {
            stack,
            project: project.into(),
            region: region.into(),
            cluster: cluster.into(),
            prefix: prefix.into(),
            gke_version: None,
            subnet_ranges: (1..=stack.facts().gpu_nics)
                .map(|n| format!("192.168.{n}.0/24"))
                .collect(),
            source_range: Self::DEFAULT_SOURCE_RANGE.into(),
            revision: Self::DEFAULT_REVISION.into(),
        }
    }

    /// Checks every name, range and version, and generates the files. Nothing calls the cloud.
    pub fn files(&self) -> Result<SetupFiles> {
        names::project(&self.project)?;
        names::region(&self.region)?;
        names::label("cluster name", &self.cluster, LONGEST_CLUSTER_NAME)?;
        names::label("prefix", &self.prefix, names::LABEL_LENGTH - "-internal-8".len())?;
        names::tag("revision", &self.revision)?;
        let other_revision = (self.revision != Self::DEFAULT_REVISION).then(|| {
            let pinned = self.stack.facts().pinned_plugin;
            format!(
                "revision {} may install another plugin than {pinned}: give jobs its tag",
                self.revision
            )
        });
        let warnings = [self.check_version()?, self.check_ranges()?, other_revision];
        let file = |name, text, executable| SetupFile { name, text, executable };
        let files = vec![
            file(
                "setup.sh",
                self.script(include_str!("setup.sh.in"), &self.setup_settings()),
                true,
            ),
            file("networks.yaml", self.networks(), false),
            file("teardown.sh", self.script(include_str!("teardown.sh.in"), &[]), true),
        ];
        Ok(SetupFiles { files, warnings: warnings.into_iter().flatten().collect() })
    }

    fn check_version(&self) -> Result<Option<String>> {
        let Some(text) = &self.gke_version else { return Ok(None) };
        let (version, supported) = (parse_version(text), self.stack.facts().supported_gke);
        let form = format!("expected MAJOR.MINOR.PATCH-gke.N, such as {supported}");
        Error::require(version.is_some(), "GKE version", text, &form)?;
        let rule = format!("GPUDirect on Autopilot needs {} or later", stack::OLDEST_GKE);
        Error::require(version >= parse_version(stack::OLDEST_GKE), "GKE version", text, &rule)?;
        for floor in self.stack.facts().gke_floors {
            let is_below = (version.zip(parse_version(floor)))
                .is_some_and(|(version, floor)| version[..2] == floor[..2] && version < floor);
            let rule = format!("in this minor version {} needs {floor} or later", self.stack);
            Error::require(!is_below, "GKE version", text, &rule)?;
        }
        Ok((version < parse_version(supported))
            .then(|| format!("the {} release notes support GKE from {supported} only", self.stack)))
    }

    fn check_ranges(&self) -> Result<Option<String>> {
        let nics = self.stack.facts().gpu_nics;
        let rule = format!("{} needs {nics} ranges, one for each GPU interface", self.stack);
        Error::require(
            self.subnet_ranges.len() == nics,
            "subnet ranges",
            &self.subnet_ranges.join(","),
            &rule,
        )?;
        let source = parse_range("source range", &self.source_range)?;
        let mut subnets: Vec<Ipv4Net> = Vec::new();
        for text in &self.subnet_ranges {
            let subnet = parse_range("subnet range", text)?;
            let require = |holds, rule: &str| Error::require(holds, "subnet range", text, rule);
            require(
                subnet.prefix_len() <= LONGEST_PREFIX,
                &format!("the smallest subnet is a /{LONGEST_PREFIX}"),
            )?;
            require(
                source.contains(&subnet),
                &format!("the source range {source} does not cover it"),
            )?;
            for other in &subnets {
                require(
                    !other.contains(&subnet) && !subnet.contains(other),
                    &format!("it overlaps {other}"),
                )?;
            }
            subnets.push(subnet);
        }
        let is_private = source.network().is_private() && source.broadcast().is_private();
        Ok((!is_private).then(|| {
            format!("the firewall rules open every port to {source}, which is not private")
        }))
    }

    fn setup_settings(&self) -> Vec<(&'static str, String)> {
        let url = |path| quote(&format!("{}/{}/{path}", upstream::REPOSITORY, self.revision));
        let ranges: Vec<_> = self.subnet_ranges.iter().map(|range| quote(range)).collect();
        let floors: Vec<_> =
            self.stack.facts().gke_floors.iter().map(|floor| quote(floor)).collect();
        vec![
            ("subnet_ranges", format!("({})", ranges.join(" "))),
            ("source_range", quote(&self.source_range)),
            ("version", quote(self.gke_version.as_deref().unwrap_or_default())),
            ("oldest_version", quote(self.stack.facts().supported_gke)),
            ("floors", format!("({})", floors.join(" "))),
            ("namespace", quote(upstream::NAMESPACE)),
            ("installer", url(self.stack.facts().installer)),
            ("injector", url(upstream::INJECTOR)),
            ("mpi_operator", quote(upstream::MPI_OPERATOR)),
        ]
    }

    /// Puts the settings and the shared functions in place of a template's marker line.
    fn script(&self, template: &str, settings: &[(&'static str, String)]) -> String {
        let shared = [
            ("project", quote(&self.project)),
            ("region", quote(&self.region)),
            ("cluster", quote(&self.cluster)),
            ("prefix", quote(&self.prefix)),
            ("networks", self.stack.facts().gpu_nics.to_string()),
        ];
        let settings: String = shared
            .iter()
            .chain(settings)
            .map(|(name, value)| format!("{name}={value}\n"))
            .collect();
        template.replacen(
            "# SETTINGS\n",
            &format!("{settings}\n{}", include_str!("shared.sh.in")),
            1,
        )
    }

    fn networks(&self) -> String {
        let objects = (1..=self.stack.facts().gpu_nics).flat_map(|n| {
            let name = stack::network_name(n);
            let parameters = json!({
                "vpc": format!("{}-net-{n}", self.prefix),
                "vpcSubnet": format!("{}-sub-{n}", self.prefix),
                "deviceMode": "NetDevice",
            });
            let reference = json!({ "group": NETWORK_GROUP, "kind": "GKENetworkParamSet", "name": name });
            let network = json!({ "type": "Device", "parametersRef": reference });
            [("GKENetworkParamSet", parameters), ("Network", network)].map(|(kind, spec)| {
                let version = format!("{NETWORK_GROUP}/v1");
                yaml::write(&json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name }, "spec": spec }))
            })
        });
        objects.collect::<Vec<_>>().join("---\n")
    }
}

/// No checked value holds a quote, so none needs escaping.
fn quote(text: &str) -> String {
    format!("'{text}'")
}

fn parse_version(text: &str) -> Option<[u64; 4]> {
    let (release, build) = text.split_once("-gke.")?;
    let number = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
    release.split('.').chain([build]).map(number).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn parse_range(option: &'static str, text: &str) -> Result<Ipv4Net> {
    let form = || Error::invalid(option, text, "expected an IPv4 range such as 192.168.1.0/24");
    let range = text.parse::<Ipv4Net>().map_err(|_| form())?.trunc();
    Error::require(range.to_string() == text, option, text, &format!("write it as {range}"))?;
    Ok(range)
}
