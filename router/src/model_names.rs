//! The names under which models and adapters are listed, and what a request gets for each.

use anyhow::anyhow;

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
    /// In the shards' order.
    #[arg(skip)]
    adapters: Vec<String>,
    /// The adapter that the model's own names stand for, counted from 1. With 0 there is none.
    #[arg(skip)]
    default_adapter: u32,
    /// Those of the embedding model and the reranker beside it.
    #[arg(skip)]
    others: Vec<String>,
}

fn name(text: &str) -> Result<String, String> {
    let name = text.trim();
    match (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        true => Ok(name.into()),
        false => Err(format!("expected a name of 1 to {MAX_NAME_BYTES} bytes, with no control characters")),
    }
}

impl ModelNames {
    /// Lists the model under `id` if it has no other name, and each name once. An adapter named `id` is the model.
    pub fn settle(&mut self, id: &str, adapters: &[String], others: Vec<String>) -> anyhow::Result<()> {
        for name in std::mem::take(&mut self.served_model_name) {
            if !self.served_model_name.contains(&name) {
                self.served_model_name.push(name);
            }
        }
        if self.served_model_name.is_empty() {
            self.served_model_name.push(id.into());
        }
        (self.adapters, self.others) = (adapters.into(), others);
        self.default_adapter = self.adapter_named(id).unwrap_or(0);
        let all = Vec::from_iter(self.all());
        let taken_twice = all.iter().enumerate().find(|(index, name)| all[..*index].contains(name));
        taken_twice
            .map_or(Ok(()), |(_, name)| Err(anyhow!("{name:?} names two of the models and adapters served")))
    }

    /// Those of the model that `--model-id` names.
    pub fn own(&self) -> &[String] {
        &self.served_model_name
    }

    /// Those of the adapters that a request must ask for.
    pub fn adapters(&self) -> impl Iterator<Item = &String> {
        self.adapters
            .iter()
            .zip(1..)
            .filter(|(_, number)| *number != self.default_adapter)
            .map(|(name, _)| name)
    }

    fn all(&self) -> impl Iterator<Item = &String> {
        self.own().iter().chain(self.adapters()).chain(&self.others)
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
        let find = |asked: &str| self.all().find(|name| *name == asked);
        match find(asked).or_else(|| find(asked.strip_suffix(":latest")?)) {
            None if self.strict_model_names && !asked.is_empty() && !self.own().is_empty() => {
                let reason =
                    format_args!("model {asked:?} not found; use one of {:?}", Vec::from_iter(self.all()));
                Err(Error::new(Kind::UnknownModel, reason))
            }
            found => Ok(found.or(self.own().first()).map_or("", String::as_str)),
        }
    }

    fn adapter_named(&self, name: &str) -> Option<u32> {
        let own = (self.default_adapter > 0 && self.own().iter().any(|own| own == name))
            .then_some(self.default_adapter);
        self.adapters.iter().position(|known| known == name).map(|index| index as u32 + 1).or(own)
    }

    /// The adapter that a request for generated text takes, counted from 1, or 0 for the base model.
    pub fn adapter(&self, model: Option<&str>, adapter_id: Option<&str>) -> Result<u32> {
        let model = self.listed(model.unwrap_or_default())?;
        if self.others.iter().any(|other| other == model) {
            return Err(Error::invalid(
                "model",
                format_args!("{model:?} does not support chat or completion"),
            ));
        }
        let Some(id) = adapter_id.filter(|id| !id.is_empty()) else {
            return Ok(self.adapter_named(model).unwrap_or(self.default_adapter));
        };
        let reason = match (self.adapter_named(id), self.adapters().any(|name| name == model && name != id)) {
            (Some(adapter), false) => return Ok(adapter),
            (Some(_), true) => format!("is {id:?}, but `model` names the adapter {model:?}"),
            (None, _) if self.adapters.is_empty() => {
                "no adapter is loaded; start the server with --lora-adapters".into()
            }
            (None, _) => format!("use one of {:?}; no adapter is named {id:?}", self.adapters),
        };
        Err(Error::invalid("adapter_id", reason))
    }
}
