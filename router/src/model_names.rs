//! The names under which the one model is listed, and which of them a request may use.

use crate::error::{Error, Kind, Result};

/// Every chunk of an answer repeats the name.
const MAX_NAME_BYTES: usize = 1024;

#[derive(clap::Args, Clone, Debug)]
pub struct ModelNames {
    /// Names to list the model under; answers use the first unless asked for another [default: the model's id]
    #[arg(long, env, value_name = "NAME", num_args = 1.., value_delimiter = ',', value_parser = name)]
    served_model_name: Vec<String>,

    /// Answer 404 to a request for any model but those listed
    #[arg(long, env)]
    strict_model_names: bool,
}

fn name(text: &str) -> Result<String, String> {
    let name = text.trim();
    match (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        true => Ok(name.into()),
        false => Err(format!("expected a name of 1 to {MAX_NAME_BYTES} bytes, with no control characters")),
    }
}

impl ModelNames {
    /// Lists the model under `id` if it has no other name, and each name once.
    pub fn settle(&mut self, id: &str) {
        for name in std::mem::take(&mut self.served_model_name) {
            if !self.served_model_name.contains(&name) {
                self.served_model_name.push(name);
            }
        }
        if self.served_model_name.is_empty() {
            self.served_model_name.push(id.into());
        }
    }

    pub fn all(&self) -> &[String] {
        &self.served_model_name
    }

    pub fn is_strict(&self) -> bool {
        self.strict_model_names
    }

    /// The name that an answer carries: the one asked for, or else the first.
    pub fn echo(&self, asked: Option<&str>) -> Result<String> {
        let asked = asked.unwrap_or_default();
        if asked.len() > MAX_NAME_BYTES {
            let reason = format_args!("has {} bytes, and the limit is {MAX_NAME_BYTES}", asked.len());
            return Err(Error::invalid("model", reason));
        }
        let listed = self.listed(asked)?;
        Ok(if asked.is_empty() { listed } else { asked }.into())
    }

    /// The listed name that `asked` stands for. Ollama's clients may add its default tag.
    pub fn listed(&self, asked: &str) -> Result<&str> {
        let find = |asked: &str| self.all().iter().find(|name| *name == asked);
        match find(asked).or_else(|| find(asked.strip_suffix(":latest")?)) {
            None if self.strict_model_names && !asked.is_empty() && !self.all().is_empty() => {
                let reason = format_args!("model {asked:?} not found; use one of {:?}", self.all());
                Err(Error::new(Kind::UnknownModel, reason))
            }
            found => Ok(found.or(self.all().first()).map_or("", String::as_str)),
        }
    }
}
