//! Finds tensors in safetensors files, from their headers alone.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tengen_kernels::Element;

use super::array::Array;
use super::checkpoint::{Source, Stored};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Tensor {
    pub array: Array,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Tensor {
    pub fn element(&self) -> Option<Element> {
        match self.dtype {
            Dtype::BF16 => Some(Element::Bf16),
            Dtype::F16 => Some(Element::F16),
            Dtype::F32 => Some(Element::F32),
            _ => None,
        }
    }

    /// Whether it can be E8M0, which was stored as plain bytes before the format had a name for it.
    pub fn is_exponents(&self) -> bool {
        matches!(self.dtype, Dtype::U8 | Dtype::F8_E8M0)
    }

    /// Negative ones become very large.
    pub fn integers(&self) -> Result<Vec<usize>> {
        let bytes = self.array.map_all()?;
        Ok(match self.dtype {
            Dtype::I32 => {
                bytes.as_chunks().0.iter().map(|bytes| i32::from_le_bytes(*bytes) as usize).collect()
            }
            Dtype::I64 => {
                bytes.as_chunks().0.iter().map(|bytes| i64::from_le_bytes(*bytes) as usize).collect()
            }
            other => bail!("a list of integers is stored as {other:?}"),
        })
    }

    pub fn stored(self) -> Stored {
        let source = match self.element() {
            Some(element) => Source::Floats(self.array, element),
            None => Source::Unreadable(format!("{:?}", self.dtype)),
        };
        Stored::new(source, self.shape)
    }
}

pub fn tensors(files: &[PathBuf]) -> Result<HashMap<String, Tensor>> {
    let mut tensors = HashMap::new();
    for path in files {
        add(&mut tensors, path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(tensors)
}

fn add(tensors: &mut HashMap<String, Tensor>, path: &Path) -> Result<()> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let cut_off = |needed: u64| {
        anyhow!("the file is cut off at {size} of {needed} bytes; delete it and download it again")
    };
    let mut length = [0; 8];
    ensure!(size >= 8, "the file is cut off at {size} bytes; delete it and download it again");
    file.read_exact(&mut length)?;
    ensure!(&length != b"version ", "it is a Git LFS pointer and not the weights; run `git lfs pull`");
    let header_bytes = u64::from_le_bytes(length);
    ensure!(header_bytes <= MAX_HEADER_BYTES, "it is not a safetensors file");
    let data_start = 8 + header_bytes;
    ensure!(data_start <= size, cut_off(data_start));
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header).context("its safetensors header is damaged")?;
    let needed = data_start.saturating_add(header.data_len() as u64);
    ensure!(needed <= size, cut_off(needed));

    let file = Rc::new(file);
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        let array = Array { file: file.clone(), offset: data_start + start as u64, bytes: end - start };
        tensors.insert(name, Tensor { array, dtype: info.dtype, shape: info.shape.clone() });
    }
    Ok(())
}
