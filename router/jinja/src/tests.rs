//! Compares rendering with Jinja2, and checks that runaway templates are stopped.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value as Json};

use super::{Result, Template, Value};
use crate::Error;
use crate::text::{Origin, Text};

fn fixture(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../integration-tests/fixtures/jinja");
    fs::read_to_string(folder.join(name)).unwrap()
}

fn render(source: &str) -> Result<Text> {
    let variables: Map<String, Json> = serde_json::from_str(&fixture("variables.json")).unwrap();
    let variable =
        |(name, json): (&String, _)| Ok((name.as_str().into(), Value::from_json(json, Origin::CLIENT)?));
    let now = jiff::civil::datetime(2026, 3, 5, 14, 7, 9, 12_000_000);
    Template::parse(source)?.render(1, now, || variables.iter().map(variable).collect())
}

/// `scripts/record_jinja.py` records the expected texts.
#[test]
fn renders_what_jinja2_renders() {
    let cases = fixture("cases.jsonl");
    let mismatches: Vec<String> = (cases.lines().map(|line| serde_json::from_str::<Json>(line).unwrap()))
        .filter_map(|case| {
            let (source, expected) = (case["template"].as_str().unwrap(), case["expected"].as_str());
            let rendered = render(source).map(Text::into_string);
            (rendered.as_deref().ok() != expected)
                .then(|| format!("{source:?}\n  {expected:?}\n  {rendered:?}"))
        })
        .collect();
    assert!(cases.lines().count() > 200);
    assert!(mismatches.is_empty(), "{} differ:\n{}", mismatches.len(), mismatches.join("\n"));
}

#[test]
fn text_keeps_its_origin_through_every_operation() {
    for expression in [
        "odd | trim | upper | lower | title | capitalize | indent | truncate(60) | center | wordwrap(9)",
        "odd.strip().split('q')[-1].replace('x', 'y').swapcase()[::-1] * 2",
        "[{odd: odd}] | tojson(indent=2) ~ [odd] ~ {odd: 1} | pprint",
        "'%s %5r' % (odd, odd) + '{} {a:>40}'.format(odd, a=odd) + odd % () + odd.format()",
        "odd | list | map('string') | sort | join + odd.partition('&') | join + odd.splitlines() | join",
        "strftime_now(odd) + odd | safe + odd.expandtabs().zfill(50).casefold()",
    ] {
        let text = render(&format!("{{{{ {expression} }}}}")).unwrap();
        let origins: Vec<Origin> = text.match_indices('😀').map(|(at, _)| text.origin_at(at)).collect();
        assert!(
            !origins.is_empty() && origins.iter().all(|origin| *origin == Origin::CLIENT),
            "{expression}"
        );
    }
    let text =
        render("{% macro m(x) %}<{{ x }}>{% endmacro %}{% set y %}{{ m(words[2]) }}{% endset %}{{ y }}")
            .unwrap();
    let expected = [("<", Origin::Template), ("fig", Origin::CLIENT), (">", Origin::Template)];
    assert_eq!(text.runs().collect::<Vec<_>>(), expected);
}

#[test]
fn runaway_templates_are_stopped() {
    let repeated = |start: &str, step: &str, end: &str| {
        format!(
            "{{% set ns = namespace(x={start}) %}}{{% for i in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}{end}"
        )
    };
    for source in [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(),
        "{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}".into(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
        "{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(),
        "{% set ns = namespace() %}{% set ns.x = ns %}{{ ns }}".into(),
        "{% set ns = namespace(x=0) %}{% for i in range(9999) %}{% set ns.x = [ns.x] %}{% endfor %}".into(),
        "{{ range(10 ** 9) }}".into(),
        "{{ 'x' * 10 ** 12 }}".into(),
        "{{ [0] * 10 ** 12 }}".into(),
        "{{ 'x' | center(10 ** 12) }}".into(),
        "{{ '%999999999999s' % 1 }}".into(),
        "{{ [[1]] | tojson(indent=10 ** 11) }}".into(),
        "{{ [1] | batch(10 ** 12, 0) | list }}".into(),
        "{{ [1] | slice(10 ** 12) | list }}".into(),
        "{{ ('x' * 10 ** 5).replace('x', 'y' * 10 ** 5) }}".into(),
        "{{ ['x' * 10 ** 6] * 999 }}".into(),
        repeated("'x'", "ns.x ~ ns.x", ""),
        repeated("[1]", "ns.x + ns.x", ""),
        repeated("1", "[ns.x, ns.x]", "{{ ns.x | tojson }}"),
    ] {
        let outcome = render(&source).map(|text| text.len());
        assert!(matches!(outcome, Err(Error::Runaway(_))), "{source}: {outcome:?}");
    }
}
