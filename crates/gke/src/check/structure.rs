//! The slips of copying a manifest from a web page: lost indentation, placeholders, unquoted numbers.

use super::pod::{Template, containers};
use super::report::{Findings, described};
use crate::error::shown;
use crate::yaml::Field;

const OBJECT_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];
const METADATA_FIELDS: [&str; 4] = ["name", "namespace", "labels", "annotations"];
const SPEC_FIELDS: [&str; 4] = ["containers", "initContainers", "nodeSelector", "volumes"];

pub(super) fn check_object(object: &Field<'_>, findings: &mut Findings<'_>) {
    if !object.get("kind").is_string() || !object.get("apiVersion").is_string() {
        let fix = "give it both; if it is the rest of the object above, remove the `...` or `---` between them";
        findings.error(object, "this document lacks `apiVersion` or `kind`", fix);
    }
}

pub(super) fn check_template(template: &Template<'_>, findings: &mut Findings<'_>) {
    for (key, field) in template.root.entries().filter(|(key, _)| !OBJECT_FIELDS.contains(key)) {
        let fix = match key {
            _ if METADATA_FIELDS.contains(&key) => "indent it under `metadata:`",
            _ if SPEC_FIELDS.contains(&key) => "indent it under `spec:`",
            _ => "correct its spelling or its indentation",
        };
        findings.error(&field, format!("{} does not belong at this level", shown(key)), fix);
    }
    let metadata = template.root.get("metadata");
    for (key, field) in metadata.entries().filter(|(key, _)| SPEC_FIELDS.contains(key)) {
        findings.error(
            &field,
            format!("`{key}` is under `metadata`"),
            "put a `spec:` line above it",
        );
    }
    if template.spec.get("containers").items().next().is_none() {
        let fix = "list them under `containers:`, indented under the pod's `spec:`";
        findings.error(&template.spec.get("containers"), "the pod has no containers", fix);
    }
    for map in
        [metadata.get("annotations"), metadata.get("labels"), template.spec.get("nodeSelector")]
    {
        map.entries().for_each(|(_, value)| check_string(&value, findings));
    }
    for list in ["containers", "initContainers", "volumes"] {
        check_named_items(&template.spec.get(list), findings);
    }
    containers(&template.spec)
        .filter(Field::is_map)
        .for_each(|container| check_container(&container, findings));
}

fn check_container(container: &Field<'_>, findings: &mut Findings<'_>) {
    for list in [container.get("command"), container.get("args")] {
        check_list(&list, findings);
        list.items().for_each(|word| check_string(&word, findings));
    }
    check_named_items(&container.get("env"), findings);
    for variable in container.get("env").items() {
        check_string(&variable.get("value"), findings);
        let name = variable.get("name");
        if name.text().is_some_and(|name| name.contains('=')) {
            let cause = format!("the variable's name is {}", described(&name));
            findings.error(&name, cause, "put what follows the `=` under `value`");
        }
    }
    check_named_items(&container.get("volumeMounts"), findings);
    for mount in container.get("volumeMounts").items().filter(Field::is_map) {
        if mount.get("value").exists() {
            findings.error(
                &mount,
                "this variable is listed among the mounts",
                "put an `env:` line above it",
            );
        } else if !mount.get("mountPath").is_string() {
            findings.error(&mount, "this mount has no `mountPath`", "add one");
        }
    }
}

fn check_list(list: &Field<'_>, findings: &mut Findings<'_>) {
    if list.has_value() && !list.is_list() {
        findings.error(
            list,
            "this must be a list",
            "start each item on a line of its own with `- `",
        );
    }
}

fn check_named_items(list: &Field<'_>, findings: &mut Findings<'_>) {
    check_list(list, findings);
    for item in list.items().filter(|item| item.get("name").text().is_none()) {
        let fix = match item.text() {
            Some("...") => "replace the placeholder, or remove it",
            Some(text) if text.contains('=') => {
                "write it as `- name: NAME`, with `value: \"VALUE\"` below"
            }
            _ => "write it as `- name: NAME`, with its other fields below",
        };
        findings.error(&item, "this item has no `name`", fix);
    }
}

fn check_string(field: &Field<'_>, findings: &mut Findings<'_>) {
    match field.text() {
        _ if field.is_string() || !field.has_value() => {}
        Some(text) => {
            let cause =
                format!("{} is a number or a boolean, and Kubernetes wants a string", shown(text));
            findings.error(field, cause, "put it in double quotes");
        }
        None => {
            let fix = "quote it, or write `|` after the key and the text on the lines below";
            findings.error(field, "this is a list or a map, and Kubernetes wants a string", fix);
        }
    }
}
