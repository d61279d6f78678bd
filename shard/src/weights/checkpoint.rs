//! Finds tensors in safetensors files, from their headers alone.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tengen_kernels::Element;

use super::Slice;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Checkpoint {
    tensors: HashMap<String, Stored>,
}

struct Stored {
    file: Rc<File>,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
    used: Cell<bool>,
}

impl Checkpoint {
    pub fn open(files: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let mut checkpoint = Self { tensors: HashMap::new() };
        for path in files {
            checkpoint.add(&path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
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
        let header: Metadata =
            serde_json::from_slice(&header).context("its safetensors header is damaged")?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        ensure!(needed <= size, cut_off(needed));

        let file = Rc::new(file);
        for (name, info) in header.tensors() {
            let offset = data_start + info.data_offsets.0 as u64;
            let (dtype, shape) = (info.dtype, info.shape.clone());
            self.tensors
                .insert(name, Stored { file: file.clone(), offset, dtype, shape, used: false.into() });
        }
        Ok(())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The names of the tensors with values that nothing has asked for so far, in no order.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.tensors
            .iter()
            .filter(|(_, stored)| !stored.used.get() && !stored.shape.contains(&0))
            .map(|(name, _)| name.as_str())
    }

    /// Keeps the tensors whose names begin with `prefix` from counting as unused.
    pub fn pass_over(&self, prefix: &str) {
        let named = self.tensors.iter().filter(|(name, _)| name.starts_with(prefix));
        named.for_each(|(_, stored)| stored.used.set(true));
    }

    pub fn parameters(&self) -> u64 {
        self.tensors.values().map(|stored| stored.shape.iter().product::<usize>() as u64).sum()
    }

    /// A tensor as a matrix. Its leading dimensions make up the rows, and the rest the columns.
    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Slice<'_>> {
        let stored = self.tensors.get(name).with_context(|| format!("the weights lack `{name}`"))?;
        stored.used.set(true);
        let product = |dimensions: &[usize]| dimensions.iter().product::<usize>();
        let mut cuts = (0..=stored.shape.len()).map(|cut| stored.shape.split_at(cut));
        let fits = cuts.any(|(leading, trailing)| (product(leading), product(trailing)) == (rows, columns));
        ensure!(
            fits,
            "`{name}` has the shape {:?}, but config.json implies {rows} by {columns}",
            stored.shape
        );
        let element = match stored.dtype {
            Dtype::BF16 => Element::Bf16,
            Dtype::F16 => Element::F16,
            Dtype::F32 => Element::F32,
            other => bail!("`{name}` is stored as {other:?}; only bf16, f16 and f32 weights are supported"),
        };
        Ok(Slice { file: &stored.file, offset: stored.offset, element, rows, columns, stride: columns })
    }
}
