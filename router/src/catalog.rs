//! What the server says of its models and adapters, in no dialect's words.

use std::sync::Arc;

use tengen_model::Task;
use tengen_proto::InfoResponse;

use crate::error::{Error, Result};
use crate::options::RequestOptions;
use crate::pipeline::{Model, Pipeline};
use crate::retrieval::Retriever;

pub struct Catalog {
    /// With all the names settled.
    pub options: RequestOptions,
    /// The first is of the model that `--model-id` names.
    pub listings: Vec<Listing>,
}

pub struct Listing {
    pub name: String,
    /// Of an adapter, the name of the model that it changes. Its facts are that model's.
    pub parent: Option<String>,
    pub facts: Arc<Facts>,
}

pub struct Facts {
    pub model: Model,
    pub task: Task,
    pub shard: InfoResponse,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub kv_tokens: usize,
    pub sees: bool,
    pub thinks: bool,
    /// Whether its template fills a gap before a suffix.
    pub inserts: bool,
    pub template: String,
}

impl From<&Pipeline> for Facts {
    fn from(pipeline: &Pipeline) -> Self {
        let template = pipeline.renderer().capabilities();
        Self {
            model: pipeline.model.clone(),
            task: Task::Generate,
            shard: pipeline.engine.info().clone(),
            max_input_tokens: pipeline.max_input_tokens,
            max_total_tokens: pipeline.max_total_tokens,
            kv_tokens: pipeline.engine.limits().kv_tokens,
            sees: pipeline.has_vision(),
            thinks: template.thinking,
            inserts: template.insert,
            template: pipeline.renderer().source(false).into(),
        }
    }
}

impl From<&Retriever> for Facts {
    fn from(Retriever { model, task, embedder, .. }: &Retriever) -> Self {
        Self {
            model: model.clone(),
            task: *task,
            shard: embedder.info().clone(),
            max_input_tokens: embedder.max_tokens(),
            max_total_tokens: embedder.max_tokens(),
            kv_tokens: 0,
            sees: false,
            thinks: false,
            inserts: false,
            template: String::new(),
        }
    }
}

impl Catalog {
    pub fn new(options: RequestOptions, first: Facts, others: impl Iterator<Item = Facts>) -> Self {
        let (names, first) = (&options.names, Arc::new(first));
        let of_first = |name: &String, parent: Option<&String>| Listing {
            name: name.clone(),
            parent: parent.cloned(),
            facts: Arc::clone(&first),
        };
        let listings = (names.own().iter().map(|name| of_first(name, None)))
            .chain(names.adapters().map(|name| of_first(name, names.own().first())))
            .chain(others.map(|facts| Listing {
                name: facts.model.id.clone(),
                parent: None,
                facts: facts.into(),
            }))
            .collect();
        Self { listings, options }
    }

    pub fn first(&self) -> &Facts {
        &self.listings[0].facts
    }

    /// The listing that a client's name stands for.
    pub fn find(&self, asked: &str) -> Result<&Listing> {
        let name = self.options.names.listed(asked)?;
        self.listings.iter().find(|listing| listing.name == name).ok_or_else(Error::bug)
    }
}
