//! One chat template, in Jinja or Go, over messages or over a single prompt, behind one `render`.

mod legacy;
mod probe;
mod repairs;
mod switches;
mod variables;

pub(crate) use probe::TemplateCapabilities;
pub(crate) use repairs::Repairs;
use serde_json::{Map, Value};
use tengen_jinja as jinja;
use tengen_jinja::Text;

use crate::context::Context;
use crate::turns::{Part, Turn};
use crate::{Error, Result, Role, go};

/// transformers' own tag, so that a template that looks at the text behaves as it does there.
const CONTINUE_TAG: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub(crate) struct Template {
    source: String,
    program: Program,
    pub capabilities: TemplateCapabilities,
}

enum Program {
    Jinja(jinja::Template),
    Go(go::Template),
}

impl Template {
    pub fn jinja(source: String, named_tokens: &Map<String, Value>) -> Result<Self> {
        Ok(Self::probed(Program::Jinja(jinja::Template::parse(&source)?), source, named_tokens))
    }

    pub fn go(source: String) -> Result<Self> {
        Ok(Self::probed(Program::Go(go::Template::parse(&source)?), source, &Map::new()))
    }

    fn probed(program: Program, source: String, named_tokens: &Map<String, Value>) -> Self {
        let mut template = Self { source, program, capabilities: TemplateCapabilities::default() };
        probe::probe_capabilities(&mut template, named_tokens);
        template
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether it names this variable or field: `messages` is `.Messages` in Go.
    pub fn reads(&self, name: &str) -> bool {
        match &self.program {
            Program::Jinja(template) => template.reads(name),
            Program::Go(template) => template.reads(name),
        }
    }

    /// Whether it runs once for each exchange.
    pub fn is_legacy(&self) -> bool {
        !self.reads("messages") && self.reads("prompt")
    }

    /// Whether transformers would run it, and so sets the standard for what it renders.
    pub fn is_standard(&self) -> bool {
        matches!(self.program, Program::Jinja(_)) && !self.is_legacy()
    }

    /// All the literal text in its source.
    pub fn literals(&self) -> &str {
        match &self.program {
            Program::Jinja(template) => template.literals(),
            Program::Go(_) => &self.source,
        }
    }

    pub fn render(&self, turns: &[Turn], context: Context) -> Result<Text> {
        if context.conversation.suffix.is_some() {
            return legacy::render_infill(self, turns, context);
        }
        if self.is_legacy() {
            return legacy::render(self, turns, context);
        }
        if !context.conversation.continues() {
            return self.render_messages(turns, context);
        }
        let mut tagged = turns.to_vec();
        let parts = tagged.last_mut().map_or(&mut [][..], |last| &mut last.parts);
        let Some(Part::Text(last)) = parts.iter_mut().rfind(|part| matches!(part, Part::Text(_))) else {
            return Err(Error::invalid("messages", "the last message has no text to continue"));
        };
        last.push_template(CONTINUE_TAG);
        cut_at_tag(&self.render_messages(&tagged, context)?)
    }

    fn render_messages(&self, turns: &[Turn], context: Context) -> Result<Text> {
        match &self.program {
            Program::Jinja(template) => Ok(template.render(turns.len(), context.now, || {
                variables::for_messages(turns, &self.capabilities, context)
            })?),
            Program::Go(template) => {
                let (system, turns) = match turns {
                    [first, rest @ ..] if first.role == Role::System && self.capabilities.has_system_slot => {
                        (first.flattened(context.image_marker), rest)
                    }
                    _ => (Text::default(), turns),
                };
                template.render(&[("system", &system)], turns, context)
            }
        }
    }

    /// One run of a legacy template.
    fn render_slots(&self, slots: &[(&str, &Text)], context: Context) -> Result<Text> {
        match &self.program {
            Program::Jinja(template) => {
                Ok(template.render(1, context.now, || variables::for_slots(slots, context))?)
            }
            Program::Go(template) => template.render(slots, &[], context),
        }
    }
}

/// Cuts at `CONTINUE_TAG`, which leaves the last turn open. If the template trimmed the space that ends the
/// tag, the message's own trailing space is trimmed too.
fn cut_at_tag(rendered: &Text) -> Result<Text> {
    let Some(at) = rendered.rfind(CONTINUE_TAG.trim_end()) else {
        let reason = "the chat template does not write the last message, so it cannot be continued; \
                      set add_generation_prompt to start a new turn";
        return Err(Error::invalid("messages", reason));
    };
    let kept = &rendered[..at];
    let trimmed = !rendered[at..].starts_with(CONTINUE_TAG);
    Ok(rendered.part(if trimmed { kept.trim_end_matches(jinja::is_space) } else { kept }))
}
