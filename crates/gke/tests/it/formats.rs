//! A manifest as people save it, and as nobody should.

use headspan_gke::Severity::Error;
use headspan_gke::{Checker, Finding, Stack};
use proptest::prelude::*;

use crate::support::*;

fn faulty() -> String {
    edit(&edit(TCPX_POD, "gpu: 8", "gpu: 4"), "v2.0.12", "v2.0.9")
}

fn without_lines(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.iter_mut().for_each(|finding| finding.line = 0);
    findings.sort_by(|a, b| a.path.cmp(&b.path));
    findings
}

#[test]
fn marks_and_line_ends_change_nothing() {
    let clean = faulty();
    assert_eq!(check(&clean).findings.len(), 2);
    for text in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.trim_end().into(),
    ] {
        assert_eq!(check(&text), check(&clean));
    }
}

#[test]
fn comments_anchors_and_json_change_only_the_lines() {
    let clean = faulty();
    let commented =
        format!("# a pod\n\n---\n{}\n...\n", clean.replace("\nspec:", "\n\n# here\nspec: # too"));
    let anchored = edit(&clean, "default-interface: eth0", "default-interface: &nic eth0")
        .replace("value: \"eth0\"", "value: *nic");
    let merged = edit(
        &edit(&clean, "{name: NCCL_CROSS_NIC", "&zero {name: NCCL_CROSS_NIC"),
        "{name: NCCL_P2P_PXN_LEVEL, value: \"0\"}",
        "{<<: *zero, name: NCCL_P2P_PXN_LEVEL}",
    );
    let json = parse(&clean);
    let pretty = format!("{json:#}");
    let escaped = edit(&pretty, "train.py", "\\ud83c\\udf0d").replace('/', "\\/");
    for text in [
        commented,
        anchored,
        merged,
        json.to_string(),
        pretty.replace("\n  ", "\n\t").replace("\": ", "\":\t"),
        escaped,
        pretty,
    ] {
        assert_eq!(
            without_lines(check(&text).findings),
            without_lines(check(&clean).findings),
            "{text}"
        );
    }
}

#[test]
fn a_syntax_error_gives_its_line() {
    let cases = [
        ("kind: Pod\nmetadata:\n  name: a\n    labels: b\n", 4, "YAML"),
        ("kind: Pod\nmetadata:\n\tname: a\n", 3, "tab"),
        ("kind: Pod\nspec: *missing\n", 2, "anchor"),
        ("kind: Pod\nspec: {}\nkind: Job\n", 3, "twice"),
        ("kind: Pod\n\nspec: {{ .Values.spec }}\n", 3, "template"),
        ("kind: Pod\nspec: \0\n", 2, "NUL"),
        ("{\n\"kind\": \"Pod\"\n\"spec\": {}\n}", 3, "YAML"),
    ];
    for (text, line, words) in cases {
        assert_eq!(finding(text, Error, words).line, line, "{text}");
    }
}

#[test]
fn what_a_web_page_leaves_behind_is_named() {
    let spaces = edit(TCPX_POD, "kind: Pod", "kind:\u{a0}Pod");
    assert!(finding(&spaces, Error, "YAML").fix.contains("no-break"));
    assert!(finding(&format!("```yaml\n{TCPX_POD}```"), Error, "YAML").fix.contains("fences"));
}

#[test]
fn size_nesting_and_aliases_are_bounded() {
    finding(&"#".repeat(Checker::MAX_BYTES + 1), Error, "larger than 16 MiB");
    finding(&"- ".repeat(100_000), Error, "deeper than 64");
    finding(&"[".repeat(100_000), Error, "cannot be read");
    finding("a: &a [*a]", Error, "itself");
    let doubling = |copies: usize| -> String {
        let level =
            |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(copies));
        "a0: &a0 x\n".to_owned() + &(1..100).map(level).collect::<String>()
    };
    finding(&doubling(9), Error, "aliases expanded");
    finding(&doubling(1), Error, "deeper than 64");
}

#[test]
fn one_value_is_bounded_but_not_a_list_in_json() {
    let long = |count| format!("\"{}\",", "a".repeat(100_000)).repeat(count);
    assert_eq!(finding(&format!("a:\n- [{}]", long(21)), Error, "one value goes on").line, 2);
    let pod = parse(TCPX_POD);
    assert_clean(&format!(
        "\n{{\"notes\": [{} 0], \"kind\": \"List\", \"items\": [{pod}]}}",
        long(21)
    ));
}

#[test]
fn an_alias_bomb_in_an_annotation_is_refused_early() {
    let bomb = format!("- &a [{}]\n      - [{}]\n      - path", "x,".repeat(40), "*a,".repeat(40));
    finding(&edit(TCPX_POD, "- path", &bomb), Error, "over 1000 values");
}

#[test]
fn findings_past_the_limit_become_one_that_keeps_their_severity() {
    let network = "kind: Network\napiVersion: networking.gke.io/v1\n\
        spec: {type: Device, parametersRef: {group: networking.gke.io, kind: GKENetworkParamSet, name: a}}";
    let warnings = format!(
        "kind: List\nitems:\n- &n\n  {}\n{}",
        network.replace('\n', "\n  "),
        "- *n\n".repeat(10_005)
    );
    for (tail, passed) in [("", true), ("- no object", false)] {
        let report = check(&format!("{warnings}{tail}"));
        assert_eq!((report.findings.len(), report.passed()), (10_001, passed));
        assert!(report.findings[10_000].cause.contains("not listed"));
    }
}

#[test]
fn no_pod_is_checked_once_the_report_is_full() {
    let pod = "{apiVersion: v1, kind: Pod, spec: {containers: [name: tcpx-daemon]}}";
    let report = check(&format!("kind: List\nitems: [{}{pod}]", "no object,".repeat(10_001)));
    assert_eq!((check(pod).checked.len(), report.checked.len()), (1, 0));
}

#[test]
fn pods_that_share_a_config_map_share_one_budget() {
    let map = format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: m}}, data: {{A: {}}}}}",
        "a".repeat(60_000)
    );
    let pod = "{apiVersion: v1, kind: Pod, spec: {containers: [{name: tcpx-daemon}, \
        {name: w, envFrom: [configMapRef: {name: m}]}]}}";
    let report =
        check(&format!("kind: List\nitems:\n- {map}\n{}", format!("- {pod}\n").repeat(300)));
    let is_out_of_sight = |finding: &&Finding| finding.cause.contains("the source in `envFrom`");
    let followed = 300 - report.findings.iter().filter(is_out_of_sight).count();
    assert_eq!(followed, Checker::MAX_BYTES / 60_017);
}

#[test]
fn a_script_that_doubles_a_variable_is_bounded() {
    let script = format!("[bash, -c, 'A=x; {} export NCCL_ALGO=$A']", "A=$A$A; ".repeat(200));
    let report = check(&edit(TCPX_POD, "[python, train.py]", &script));
    assert_eq!(report.findings[0].cause, "the value of `NCCL_ALGO` is not in this file");
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn a_damaged_manifest_never_panics(
        source in 0..3_usize,
        edits in prop::collection::vec((any::<usize>(), 0..20_usize, "[-:\\[\\]{}&*!|>'\"#,$ \n\ta0é]{0,4}"), 1..4),
    ) {
        let manifest = full_job(Stack::Tcpxo).manifest().unwrap();
        let report = check(&damage([TCPX_POD, TCPXO_POD, &manifest][source], &edits));
        prop_assert!(!report.checked.is_empty() || !report.passed());
    }

    #[test]
    fn no_script_panics(script in r#"(sh -c |mpirun |-x |--mca |export |source |env |A=|\$A|[$(){}`'"\\;#\n é:-]){0,24}"#) {
        let command = serde_json::json!(["bash", "-c", script]).to_string();
        prop_assert_eq!(check(&edit(TCPX_POD, "[python, train.py]", &command)).checked.len(), 1);
    }
}
