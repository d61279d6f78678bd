//! How a template's failures are worded.

use tengen_jinja::{Template, Text};
use tengen_prompt::Error;

fn render(source: &str) -> Result<Text, Error> {
    Ok(Template::parse(source)?.render(1, Default::default(), || Ok(Vec::new()))?)
}

#[test]
fn errors_name_their_line() {
    let message = |source: &str| render(source).unwrap_err().to_string();
    assert_eq!(message("a\n{{ nothing.b }}"), "the chat template failed: 'nothing' is undefined (line 2)");
    assert!(message("\n\n{% if x %}").contains("expected `endif`"));
    assert!(message(&format!("{{{{ {} }}}}", "(".repeat(9999))).contains("syntax error"));
    assert_eq!(render("{{ raise_exception('No ' ~ 1) }}"), Err(Error::Refused("No 1".into())));
}
