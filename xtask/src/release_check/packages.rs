//! The workspace as a registry would get it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Release;
use crate::process::Run;

const IN_EVERY_PACKAGE: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];

/// A member of the workspace, as `cargo metadata` describes it.
#[derive(Deserialize)]
pub(super) struct Package {
    pub(super) name: String,
    pub(super) rust_version: String,
    version: String,
    manifest_path: PathBuf,
    features: BTreeMap<String, IgnoredAny>,
    /// The registries that it is limited to.
    publish: Option<IgnoredAny>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
}

impl Package {
    pub(super) fn published(release: &Release) -> Result<Vec<Self>> {
        Self::published_in(release, &release.clone)
    }

    pub(super) fn published_in(release: &Release, checkout: &Path) -> Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Metadata {
            packages: Vec<Package>,
        }
        let text = release.cargo(checkout, "metadata --format-version 1 --no-deps").read()?;
        let Metadata { packages } = serde_json::from_str(&text)?;
        Ok(packages.into_iter().filter(|package| package.publish.is_none()).collect())
    }

    pub(super) fn is_library(&self) -> bool {
        self.targets.iter().any(|target| target.kind == ["lib"])
    }

    /// Every subset of its features, as `--features` takes it.
    pub(super) fn feature_sets(&self) -> Vec<String> {
        self.features.keys().fold(vec![String::new()], |sets, feature| {
            sets.into_iter().flat_map(|set| [set.clone(), format!("{set}{feature},")]).collect()
        })
    }

    /// Fails unless `unpacked` has the licences, a README, and all of the crate but its tests.
    fn check_contents(&self, release: &Release, unpacked: &Path) -> Result<()> {
        let source = self.manifest_path.with_file_name("");
        let tracked = release.git().current_dir(source).args(["ls-files", ":!tests"]).read()?;
        let mut missing: Vec<_> = tracked.lines().chain(IN_EVERY_PACKAGE).collect();
        missing.retain(|file| !unpacked.join(file).is_file());
        ensure!(missing.is_empty(), "the package {} lacks {}", self.name, missing.join(", "));
        Ok(())
    }
}

/// Packages every crate, and unpacks the packages so that they stand in for the registry's. Gives
/// the folder of the command, whose build needs them all and so verifies them.
pub(super) fn unpack(release: &Release) -> Result<String> {
    release.cargo(&release.clone, "package --workspace --locked --no-verify").run()?;
    let folder = release.fresh_folder("packages")?;
    let mut manifest = "[workspace]\nmembers = [\"headspan*\"]\nresolver = \"3\"\n".to_owned();
    manifest += "[patch.crates-io]\n";
    for package @ Package { name, version, .. } in &Package::published(release)? {
        let archive = release.folder.join(format!("target/package/{name}-{version}.crate"));
        // Cargo gives all files one old time, which would pass for the last run's without `-m`.
        release.tools.command("tar").current_dir(&folder).arg("-xmzf").arg(archive).run()?;
        fs::rename(folder.join(format!("{name}-{version}")), folder.join(name))?;
        package.check_contents(release, &folder.join(name))?;
        writeln!(manifest, "{name} = {{ path = \"{name}\" }}")?;
    }
    fs::write(folder.join("Cargo.toml"), manifest)?;
    // Other people's crates keep their tested versions, and the lock drops what is not used.
    fs::copy(release.clone.join("Cargo.lock"), folder.join("Cargo.lock"))?;
    release.cargo(&folder, "update --workspace --quiet").run()?;
    Ok(folder.join("headspan").display().to_string())
}
