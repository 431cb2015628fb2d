//! Joins the rustdoc JSON of several crates, as a linker joins object files.
//!
//! A description numbers its items. `index` holds the crate's own, and `paths` gives the full path
//! of all that it mentions, its own or not. Two numbers with one path are one item, so once they
//! are made equal, a re-export leads to the definition.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value};

/// The fields under which a number is not that of an item.
const PLAIN_NUMBERS: [&str; 3] = ["attrs", "crate_id", "span"];

/// The description of the crate `name`, which also defines what that crate takes from `crates`.
pub(super) fn link(name: &str, crates: &BTreeMap<String, Value>) -> Value {
    let own = &crates[name];
    let is_used = |other: &str| objects(&own["external_crates"]).any(|(_, it)| it["name"] == other);
    let used = crates.iter().filter(|(other, _)| is_used(other)).map(|(_, other)| other);

    let mut linker = Linker::default();
    let mut linked = own.clone();
    linked["root"] = linker.add(own, own);
    for other in used {
        linker.add(other, own);
    }
    (linked["index"], linked["paths"]) = (linker.index.into(), linker.paths.into());
    linked
}

fn objects(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

#[derive(Default)]
struct Linker {
    /// The new number of each item, by a name that is the same in every crate.
    numbers: HashMap<String, usize>,
    index: Map<String, Value>,
    paths: Map<String, Value>,
}

impl Linker {
    /// Adds the items of `source` as if they were those of `own`. Gives the number of its root.
    fn add(&mut self, source: &Value, own: &Value) -> Value {
        let root = &source["paths"][source["root"].to_string()]["path"];
        let mut renumber = |id: &str| {
            let name = match &source["paths"][id] {
                // Anonymous constants share a path.
                it if it.is_null()
                    || it["path"].as_array().is_some_and(|path| is_unnamed(path)) =>
                {
                    format!("{root} {id}")
                }
                it => format!("{} {}", it["kind"], it["path"]),
            };
            let next = self.numbers.len();
            *self.numbers.entry(name).or_insert(next)
        };
        for (field, merged) in [("index", &mut self.index), ("paths", &mut self.paths)] {
            for (id, entry) in objects(&source[field]) {
                let (id, mut entry) = (renumber(id).to_string(), entry.clone());
                renumber_all(&mut entry, &mut renumber);
                if entry["crate_id"] == 0 {
                    merged.insert(id, entry);
                } else if let Some(crate_id) = crate_id_in(own, source, &entry["crate_id"]) {
                    entry["crate_id"] = crate_id.into();
                    merged.entry(id).or_insert(entry);
                }
            }
        }
        renumber(&source["root"].to_string()).into()
    }
}

fn is_unnamed(path: &[Value]) -> bool {
    path.iter().any(|part| part == "_")
}

/// The number that `own` has for the outside crate that is `id` to `source`.
fn crate_id_in(own: &Value, source: &Value, id: &Value) -> Option<u64> {
    let name = &source["external_crates"][id.to_string()]["name"];
    objects(&own["external_crates"]).find(|(_, other)| other["name"] == *name)?.0.parse().ok()
}

fn renumber_all(value: &mut Value, renumber: &mut impl FnMut(&str) -> usize) {
    match value {
        Value::Number(id) => *value = renumber(&id.to_string()).into(),
        Value::Array(items) => items.iter_mut().for_each(|item| renumber_all(item, renumber)),
        Value::Object(fields) => fields
            .iter_mut()
            .filter(|(field, _)| !PLAIN_NUMBERS.contains(&field.as_str()))
            .for_each(|(_, item)| renumber_all(item, renumber)),
        Value::Null | Value::Bool(_) | Value::String(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_re_export_leads_to_the_definition_and_its_fields() {
        let summary = |id, kind, path| json!({"crate_id": id, "kind": kind, "path": path});
        let feed = || vec!["low", "Feed"];
        let high = json!({
            "root": 0,
            "index": {"0": {"crate_id": 0, "items": [1]}, "1": {"crate_id": 0, "use": 2}},
            "paths": {"0": summary(0, "module", vec!["high"]), "2": summary(7, "struct", feed())},
            "external_crates": {"7": {"name": "low"}},
        });
        let low = json!({
            "root": 2,
            "index": {"0": {"crate_id": 0, "fields": [1]}, "1": {"crate_id": 0, "span": [1]}},
            "paths": {"0": summary(0, "struct", feed()), "2": summary(0, "module", vec!["low"])},
        });
        let linked = link("high", &[("high".into(), high), ("low".into(), low)].into());
        let item = |id: &Value| &linked["index"][id.to_string()];
        let definition = item(&item(&item(&linked["root"])["items"][0])["use"]);
        assert_eq!(*item(&definition["fields"][0]), json!({"crate_id": 0, "span": [1]}));
    }
}
