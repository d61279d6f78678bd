//! Takes a request's texts through the tokenizer and the shards, to vectors or to a ranking.

use std::mem;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tengen_proto::Text;
use tokenizers::TruncationDirection;

use super::inputs::{Input, Inputs};
use super::tokenizer::Fit;
use super::{Retriever, check_count};
use crate::error::{Error, Kind, Result};
use crate::numbers::Integer;
use crate::pipeline::{RequestHandle, Served, count};

/// Each so many texts queue anew for a thread, so that a large request holds one no longer than a small one.
const TEXTS_PER_TURN: usize = 32;

pub struct EmbedRequest {
    pub inputs: Inputs,
    pub fit: Fit,
    pub prompt_name: Option<String>,
    pub dimensions: Option<Integer>,
    /// Without it, the model's files decide.
    pub normalize: Option<bool>,
    pub priority: Option<Integer>,
}

pub struct Embeddings {
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
}

impl Embeddings {
    /// The numbers in all vectors.
    pub fn values(&self) -> usize {
        self.vectors.iter().map(Vec::len).sum()
    }
}

pub struct RerankRequest {
    pub query: String,
    /// Where the request has the documents.
    pub field: &'static str,
    pub documents: Arc<[String]>,
    /// A document's further tokens are dropped.
    pub document_tokens: Option<usize>,
    pub fit: Fit,
    pub priority: Option<Integer>,
}

pub struct Ranking {
    /// The index and the logit of each document, best first.
    pub order: Vec<(usize, f32)>,
    pub tokens: usize,
}

/// From a logit to a score between 0 and 1.
pub fn score(logit: f32) -> f64 {
    1.0 / (1.0 + f64::from(-logit).exp())
}

impl RequestHandle<Retriever> {
    pub async fn embed(&self, request: EmbedRequest) -> Result<Embeddings> {
        let EmbedRequest { mut inputs, fit, prompt_name, dimensions, normalize, priority } = request;
        let (model, config) = (self.model(), &self.model().config);
        let whole = config.dimensions.unwrap_or(usize::MAX).min(model.dimensions());
        let dimensions = count("dimensions", dimensions, 1, whole)?;
        let prompt = model.prompt(prompt_name.as_deref())?.to_owned();
        let unpooled = if config.excludes_prompt && !prompt.is_empty() {
            model.tokenizer.prompt_tokens(&prompt)?
        } else {
            0
        };
        let items = mem::take(&mut inputs.items);
        let tokenize = move |model: &Retriever, index, input| {
            let text = match input {
                Input::Text(text) => (model.tokenizer.read(&format!("{prompt}{text}"), fit))
                    .and_then(|tokens| model.tokenizer.join(tokens, None, fit))
                    .map(|text| Text { unpooled: unpooled as u32, ..text }),
                Input::Tokens(_) if prompt_name.is_some() => {
                    Err(Error::invalid("", "token ids take no `prompt_name`"))
                }
                Input::Tokens(ids) => model.check_ids(&ids).and_then(|()| model.tokenizer.fit_ids(ids, fit)),
            };
            text.and_then(not_empty).map_err(|error| error.at(inputs.path(index)))
        };
        let mut embeddings = self.run(items, tokenize, priority).await?;
        let normalizes = normalize.unwrap_or(config.normalizes);
        let finish = |vector: &mut Vec<f32>| {
            // sentence-transformers applies its own `truncate_dim` last, and does not normalise again.
            if normalizes && normalize.is_none() && dimensions.is_none() {
                scale_to_unit(vector);
                return vector.truncate(whole);
            }
            vector.truncate(dimensions.unwrap_or(whole));
            if normalizes {
                scale_to_unit(vector);
            }
        };
        embeddings.vectors.iter_mut().for_each(finish);
        Ok(embeddings)
    }

    pub async fn rerank(&self, request: RerankRequest) -> Result<Ranking> {
        let RerankRequest { query, field, documents, document_tokens, fit, priority } = request;
        check_count(field, documents.len())?;
        let read_query = move |model: &Retriever| {
            let tokens = model.tokenizer.read(&format!("{}{query}", model.prompt(None)?), fit);
            let fitting =
                tokens.and_then(|tokens| model.tokenizer.join(tokens.clone(), None, fit).map(|_| tokens));
            fitting.map_err(|error| error.at("query"))
        };
        let (query, count) = (self.work(read_query).await?, documents.len());
        let tokenize = move |model: &Retriever, index: usize, ()| {
            // A document that is cut need not be counted.
            let cut = document_tokens.map(|_| Fit { truncation: Some(TruncationDirection::Right), ..fit });
            let document = model.tokenizer.read(&documents[index], cut.unwrap_or(fit));
            let document = document.map(|tokens| tokens.keep_first(document_tokens.unwrap_or(usize::MAX)));
            let pair = document.and_then(|document| model.tokenizer.join(query.clone(), Some(document), fit));
            pair.and_then(not_empty).map_err(|error| {
                match error.kind {
                    Kind::TooLong => {
                        Error::new(error.kind, format_args!("with the query, it {}", error.reason()))
                    }
                    _ => error,
                }
                .at(format_args!("{field}[{index}]"))
            })
        };
        let Embeddings { vectors, tokens } = self.run(vec![(); count], tokenize, priority).await?;
        let mut order = Vec::from_iter(vectors.concat().into_iter().enumerate());
        order.sort_by(|(_, first), (_, second)| second.total_cmp(first));
        Ok(Ranking { order, tokens })
    }

    /// Holds on to documents if the reply will repeat them, and gives their bytes.
    pub fn keep(
        &self,
        documents: &Arc<[String]>,
        repeats: Option<bool>,
    ) -> Result<(Option<Arc<[String]>>, usize)> {
        let kept = repeats.unwrap_or(false).then(|| Arc::clone(documents));
        let bytes = kept.iter().flat_map(|documents| documents.iter().map(String::len)).sum();
        self.charge(2 * bytes).map(|()| (kept, bytes))
    }

    async fn run<T: Send + 'static>(
        &self,
        items: Vec<T>,
        tokenize: impl Fn(&Retriever, usize, T) -> Result<Text> + Send + Sync + 'static,
        priority: Option<Integer>,
    ) -> Result<Embeddings> {
        let model = self.model();
        self.charge(items.len() * model.dimensions() * size_of::<f32>())?;
        let tokenize = Arc::new(tokenize);
        let turns = stream::iter(items.into_iter().enumerate()).chunks(TEXTS_PER_TURN).map(move |items| {
            let (handle, tokenize) = (self.clone(), Arc::clone(&tokenize));
            let work = move |model: &Retriever| {
                items.into_iter().map(|(index, item)| tokenize(model, index, item)).collect()
            };
            async move {
                let texts: Vec<Text> = handle.work(work).await?;
                let ids: usize = texts.iter().map(|text| text.token_ids.len() + text.type_ids.len()).sum();
                handle.charge(ids * size_of::<u32>()).map(|()| texts)
            }
        });
        let texts =
            turns.buffered(model.intake().options.validation_workers.get()).boxed().try_concat().await?;
        self.prepared();

        let tokens = texts.iter().map(|text| text.token_ids.len()).sum();
        let call = self.call(priority.map_or(0, Integer::as_priority));
        let vectors = tokio::select! {
            vectors = model.embedder.embed(&call, texts) => vectors?,
            refusal = self.overdue(&call) => return Err(refusal),
        };
        self.embedded(tokens);
        match vectors.iter().position(|vector| !vector.iter().all(|value| value.is_finite())) {
            None => Ok(Embeddings { vectors, tokens }),
            Some(index) => {
                let reason = format_args!(
                    "the model's result for text {index} is not finite: its weights are damaged, or need another --dtype"
                );
                Err(Error::new(Kind::Generation, reason))
            }
        }
    }
}

fn not_empty(text: Text) -> Result<Text> {
    match text.token_ids.len() > text.unpooled as usize {
        true => Ok(text),
        false => Err(Error::invalid("", "cannot be empty")),
    }
}

fn scale_to_unit(vector: &mut [f32]) {
    let length = vector.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
}
