//! The forms that names must have. None admits a character that a shell or YAML treats specially.

use crate::{Error, Result};

/// The longest DNS label, and so the longest name of most objects.
pub(crate) const LABEL_LENGTH: usize = 63;

/// Whether `text` is a DNS-1123 label, whatever its length.
fn has_label_form(text: &str) -> bool {
    let allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
    !text.is_empty() && text.chars().all(allowed) && !text.starts_with('-') && !text.ends_with('-')
}

/// A DNS-1035 label, which is also the form of Compute Engine's names.
pub(crate) fn label(option: &'static str, text: &str, longest: usize) -> Result<()> {
    let holds = has_label_form(text) && text.starts_with(char::is_alphabetic);
    let rule = format!(
        "use at most {longest} lower-case letters, digits and hyphens, with a letter first and no hyphen last"
    );
    Error::require(holds && text.len() <= longest, option, text, &rule)
}

pub(crate) fn namespace(text: &str) -> Result<()> {
    let rule = "use at most 63 lower-case letters, digits and inner hyphens";
    Error::require(has_label_form(text) && text.len() <= LABEL_LENGTH, "namespace", text, rule)
}

/// A DNS subdomain: the name of a Secret or a claim.
pub(crate) fn subdomain(option: &'static str, text: &str) -> Result<()> {
    let rule = "use at most 253 lower-case letters, digits, and inner hyphens and dots";
    Error::require(text.len() <= 253 && text.split('.').all(has_label_form), option, text, rule)
}

/// A project id, with the `example.com:` that old organisations put in front.
pub(crate) fn project(text: &str) -> Result<()> {
    let (domain, id) = text.split_once(':').unwrap_or(("none", text));
    let holds = subdomain("", domain).is_ok() && label("", id, 30).is_ok() && id.len() >= 6;
    let rule =
        "a project id has 6 to 30 lower-case letters, digits and hyphens, with a letter first";
    Error::require(holds, "project", text, rule)
}

fn is_region(text: &str) -> bool {
    has_label_form(text)
        && text.starts_with(char::is_alphabetic)
        && text.matches('-').count() == 1
        && text.ends_with(char::is_numeric)
}

pub(crate) fn region(text: &str) -> Result<()> {
    let rule = "expected a region such as us-central1 (an Autopilot cluster has no single zone)";
    Error::require(is_region(text), "region", text, rule)
}

pub(crate) fn zone(text: &str) -> Result<()> {
    let holds = text.rsplit_once('-').is_some_and(|(region, _)| is_region(region));
    let holds = holds && label("", text, LABEL_LENGTH).is_ok();
    Error::require(holds, "zone", text, "expected a zone such as us-central1-a")
}

/// An image tag, a git revision or the key of a Secret.
pub(crate) fn tag(option: &'static str, text: &str) -> Result<()> {
    let holds = text.len() <= 128
        && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    let rule =
        "use at most 128 letters, digits and underscores, with dots and hyphens after the first";
    Error::require(holds, option, text, rule)
}

/// Splits an image reference into its repository and its tag, dropping any digest.
pub(crate) fn split_image(image: &str) -> (&str, Option<&str>) {
    let named = image.split_once('@').map_or(image, |(named, _)| named);
    match named.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
        _ => (named, None),
    }
}

pub(crate) fn image(text: &str) -> Result<()> {
    let (repository, image_tag) = split_image(text);
    let is_component = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && !part.contains(|c: char| c.is_ascii_uppercase())
    };
    let holds = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/:@".contains(c))
        && repository.split('/').all(is_component)
        && image_tag.is_none_or(|text| tag("", text).is_ok());
    Error::require(holds, "image", text, "expected REGISTRY/NAME:TAG, with the name in lower case")
}

/// Whether a shell would take `text` as the name of a variable.
pub(crate) fn is_variable(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
