//! What follows the pooling: sentence-transformers' dense layers, or a reranker's classifier.

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use tengen_model::{DenseModule, ModelFolder, Pooling, SentenceConfig};
use tengen_proto::{Text, Vector};

use super::config::Family;
use super::layer::Builder;
use super::pooling::Pooled;
use crate::ops::{Activation, Linear, Norm, Ops};
use crate::weights::{self, Loader};

pub struct Head {
    pooling: Vec<Pooling>,
    width: usize,
    stages: Vec<Stage>,
    pub dimensions: usize,
}

enum Stage {
    Linear(Box<dyn Linear>),
    Tanh,
    Activate(Activation),
    Norm(Norm),
}

impl Head {
    /// For states that are `width` long.
    pub fn of_modules(loader: &Loader, config: SentenceConfig, width: usize) -> Result<Self> {
        let dimensions = config.pooling.len() * width;
        let mut head = Self { pooling: config.pooling, width, stages: Vec::new(), dimensions };
        for dense in &config.dense {
            head.add_dense(loader, dense)
                .with_context(|| format!("cannot load {}", dense.folder.display()))?;
        }
        Ok(head)
    }

    fn add_dense(&mut self, loader: &Loader, dense: &DenseModule) -> Result<()> {
        let &DenseModule { in_features, out_features, .. } = dense;
        ensure!(
            in_features == self.dimensions && out_features > 0,
            "it takes {in_features} values, and gets {}",
            self.dimensions
        );
        let checkpoint = weights::open_safetensors(ModelFolder(&dense.folder), None)?;
        let linear =
            Loader::new(&checkpoint, loader.ops, loader.held).linear("linear", out_features, in_features)?;
        let activation = match dense.activation_function.as_deref().and_then(|class| class.rsplit('.').next())
        {
            None | Some("Tanh") => Some(Stage::Tanh),
            Some("Identity") => None,
            Some("GELU") => Some(Stage::Activate(Activation::Gelu)),
            Some("ReLU") => Some(Stage::Activate(Activation::Relu)),
            Some("SiLU") => Some(Stage::Activate(Activation::Silu)),
            Some(other) => bail!("the activation {other:?} is not implemented"),
        };
        self.stages.extend([Stage::Linear(linear)].into_iter().chain(activation));
        self.dimensions = out_features;
        Ok(())
    }

    pub fn of_classifier(builder: Builder) -> Result<Self> {
        let Builder { loader, config, .. } = builder;
        let (labels, width) = (config.labels, config.hidden_size);
        ensure!(
            labels == 1,
            "it is a classifier with {labels} labels, and only those with one label are rerankers"
        );
        let linear = |name: &str, outputs| loader.linear(name, outputs, width).map(Stage::Linear);
        let stages = match config.family {
            Family::Bert => {
                vec![linear(&builder.name("pooler.dense"), width)?, Stage::Tanh, linear("classifier", 1)?]
            }
            Family::Roberta | Family::Mpnet => {
                vec![linear("classifier.dense", width)?, Stage::Tanh, linear("classifier.out_proj", 1)?]
            }
            Family::ModernBert => vec![
                linear("head.dense", width)?,
                Stage::Activate(config.classifier_activation()?),
                Stage::Norm(builder.norm("head.norm")?),
                linear("classifier", 1)?,
            ],
        };
        Ok(Self { pooling: vec![config.classifier_pooling], width, stages, dimensions: 1 })
    }

    pub fn reads_last_only(&self) -> bool {
        self.pooling == [Pooling::LastToken]
    }

    pub fn begin(&self, text: &Text) -> Pooled {
        Pooled::new(&self.pooling, self.width, text)
    }

    pub fn finish(&self, ops: &dyn Ops, texts: Vec<Pooled>) -> Result<Vec<Vector>> {
        let count = texts.len();
        let mut values = Vec::from_iter(texts.into_iter().flat_map(Pooled::finish));
        if !self.stages.is_empty() {
            let pooled = ops.tensor(values, &[count, self.pooling.len() * self.width])?;
            let result = self.stages.iter().try_fold(pooled, |x, stage| match stage {
                Stage::Linear(linear) => linear.apply(&x),
                Stage::Tanh => Ok(x.tanh()?),
                Stage::Activate(activation) => ops.activate(&x, *activation),
                Stage::Norm(norm) => norm.apply(ops, &x),
            })?;
            values = result.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        }
        Ok(values.chunks_exact(self.dimensions).map(|values| Vector { values: values.into() }).collect())
    }
}
