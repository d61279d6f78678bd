//! Parses one GGUF file's header. It trusts no count or size, and knows no model.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use serde_json::Value;

use super::types::TensorType;

/// Each is several times what any published file has.
const MAX_HEADER_BYTES: usize = 64 << 20;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_LIST: u64 = 1 << 21;
const MAX_NAME_BYTES: usize = 256;
/// A list that is a setting has at most an item for each layer.
const MAX_SETTING_LIST: usize = 4096;

const STRING: u32 = 8;
const LIST: u32 = 9;

pub struct Header {
    pub path: PathBuf,
    pub file: File,
    bytes: Mmap,
    /// Where each key's type and value begin.
    values: HashMap<String, usize>,
    /// Where the tensors are described, and how many there are.
    tensors: (usize, usize),
}

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// The slowest dimension first, as in safetensors. None is 0.
    pub shape: Vec<usize>,
    pub kind: TensorType,
    /// From the start of the file, which holds all of its `bytes`.
    pub offset: u64,
    pub bytes: u64,
}

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let end = self.at.saturating_add(count as usize);
        ensure!(
            end <= MAX_HEADER_BYTES,
            "its header is damaged: it claims to be longer than the limit of {} MiB",
            MAX_HEADER_BYTES >> 20
        );
        let taken =
            self.bytes.get(self.at..end).with_context(|| cut_off(self.bytes.len() as u64, end as u64))?;
        self.at = end;
        Ok(taken)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into()?)
    }

    fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn count(&mut self, most: u64, what: &str) -> Result<usize> {
        let count = self.u64()?;
        ensure!(count <= most, "its header is damaged: it claims {count} {what}, and the limit is {most}");
        Ok(count as usize)
    }

    fn text(&mut self) -> Result<&'a str> {
        let length = self.u64()?;
        str::from_utf8(self.take(length)?).ok().context("it has a string that is not UTF-8")
    }

    /// Names go into messages, so they must be short and on one line.
    fn name(&mut self) -> Result<&'a str> {
        let name = self.text()?;
        ensure!(
            is_name(name),
            "its header is damaged: a name is over {MAX_NAME_BYTES} bytes, or is not text"
        );
        Ok(name)
    }

    /// The type and the count of a value's items. A value that is not a list is its one item.
    fn items(&mut self) -> Result<(u32, Option<usize>)> {
        match self.u32()? {
            LIST => Ok((self.u32()?, Some(self.count(MAX_LIST, "items in a list")?))),
            kind => Ok((kind, None)),
        }
    }

    fn item(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => f64::from(f32::from_le_bytes(self.fixed()?)).into(),
            7 => (self.fixed()? != [0]).into(),
            STRING => self.text()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => f64::from_le_bytes(self.fixed()?).into(),
            _ => bail!("its header is damaged: a value has the type {kind}"),
        })
    }

    fn skip_value(&mut self) -> Result<()> {
        let (kind, count) = self.items()?;
        let (count, start) = (count.unwrap_or(1), self.at);
        if kind == STRING {
            return (0..count).try_for_each(|_| self.u64().and_then(|length| self.take(length)).map(drop));
        }
        if let Some(others) = count.checked_sub(1) {
            self.item(kind)?;
            self.take(((self.at - start) * others) as u64)?;
        }
        Ok(())
    }

    /// Its offset counts from the start of all tensors' data.
    fn tensor(&mut self) -> Result<Tensor> {
        let name = self.name()?.to_owned();
        let dimensions = self.u32()?;
        ensure!(dimensions <= 4, "its header is damaged: `{name}` has {dimensions} dimensions");
        let mut shape = (0..dimensions).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        let kind = TensorType::from_id(self.u32()?).with_context(|| format!("`{name}`"))?;
        let (weights, block_bytes) = kind.block();
        let count = shape.iter().try_fold(1_usize, |count, size| count.checked_mul(*size));
        let count = count.filter(|count| *count > 0 && shape.first().unwrap_or(&1).is_multiple_of(weights));
        let bytes = count.and_then(|count| (count / weights).checked_mul(block_bytes));
        shape.reverse();
        let bytes =
            bytes.with_context(|| format!("its header is damaged: `{name}` is {shape:?} of {kind:?}"))?;
        Ok(Tensor { name, shape, kind, offset: self.u64()?, bytes: bytes as u64 })
    }
}

fn is_name(text: &str) -> bool {
    text.len() <= MAX_NAME_BYTES && !text.contains(char::is_control)
}

fn cut_off(size: u64, needed: u64) -> String {
    format!("the file is cut off at {size} of {needed} bytes, or its header is damaged; download it again")
}

impl Header {
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for its writer.
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let file = File::open(path)?;
        // SAFETY: the bytes are checked each time that they are read. A file that is cut meanwhile ends the
        // process, which is all that an error would do.
        let bytes = unsafe { Mmap::map(&file) }?;
        let mut reader = Reader { bytes: &bytes, at: 0 };
        match &reader.fixed()? {
            b"GGUF" => {}
            b"vers" => bail!("it is a Git LFS pointer and not the weights; run `git lfs pull`"),
            _ => bail!("it is not a GGUF file; for safetensors, give the folder that holds config.json"),
        }
        match reader.u32()? {
            2 | 3 => {}
            0x0200_0000 | 0x0300_0000 => {
                bail!("it is a big-endian GGUF file, and only little-endian ones are read")
            }
            version => bail!("it has version {version} of GGUF, and only 2 and 3 are read"),
        }
        let (tensors, mut values) = (reader.count(MAX_ENTRIES, "tensors")?, HashMap::new());
        for _ in 0..reader.count(MAX_ENTRIES, "keys")? {
            let key = reader.name()?;
            ensure!(values.insert(key.to_owned(), reader.at).is_none(), "it has the key `{key}` twice");
            reader.skip_value()?;
        }
        Ok(Self { path: path.into(), file, values, tensors: (reader.at, tensors), bytes })
    }

    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        let mut reader = Reader { bytes: &self.bytes, at: self.tensors.0 };
        let mut tensors = (0..self.tensors.1).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;
        let alignment = self.integer("general.alignment")?.unwrap_or(32);
        ensure!(alignment.is_power_of_two() && alignment <= 1 << 30, "`general.alignment` is {alignment}");
        tensors.sort_by_key(|tensor| tensor.offset);
        let (start, mut end) = ((reader.at as u64).next_multiple_of(alignment), 0);
        for tensor in &mut tensors {
            tensor.offset = tensor.offset.saturating_add(start);
            // Otherwise a small file could stand for any amount of weights.
            ensure!(tensor.offset >= end, "its header is damaged: `{}` overlaps another tensor", tensor.name);
            end = tensor.offset.saturating_add(tensor.bytes);
        }
        ensure!(end <= self.bytes.len() as u64, cut_off(self.bytes.len() as u64, end));
        Ok(tensors)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// The items of a value, if the key is there, and whether they are a list.
    fn read<'a, T>(
        &'a self,
        key: &str,
        most: usize,
        item: impl Fn(&mut Reader<'a>, u32) -> Result<T>,
    ) -> Result<Option<(Vec<T>, bool)>> {
        let read = |at: &usize| {
            let mut reader = Reader { bytes: &self.bytes, at: *at };
            let (kind, count) = reader.items()?;
            ensure!(count.is_none_or(|count| count <= most), "it lists more than {most} items");
            let items = (0..count.unwrap_or(1)).map(|_| item(&mut reader, kind));
            Ok((items.collect::<Result<_>>()?, count.is_some()))
        };
        self.values.get(key).map(read).transpose().with_context(|| format!("`{key}`"))
    }

    /// A number, a switch, a name or a short list of them. It is null if the key is missing.
    pub(super) fn setting(&self, key: &str) -> Result<Value> {
        let item = |reader: &mut Reader, kind| match reader.item(kind)? {
            Value::String(text) if !is_name(&text) => {
                bail!("it is over {MAX_NAME_BYTES} bytes, or not a name")
            }
            Value::Null => bail!("it is not a finite number"),
            value => Ok(value),
        };
        Ok(match self.read(key, MAX_SETTING_LIST, item)? {
            Some((items, true)) => items.into(),
            one => one.and_then(|(mut items, _)| items.pop()).unwrap_or_default(),
        })
    }

    pub(super) fn integer(&self, key: &str) -> Result<Option<u64>> {
        match self.setting(key)? {
            Value::Null => Ok(None),
            value => value.as_u64().map(Some).with_context(|| format!("`{key}` is not a whole number")),
        }
    }

    /// None if the key is missing.
    pub(super) fn texts(&self, key: &str) -> Result<Vec<&str>> {
        let texts = self.read(key, usize::MAX, |reader, kind| {
            ensure!(kind == STRING, "it is not text");
            reader.text()
        })?;
        Ok(texts.unwrap_or_default().0)
    }

    /// None if the key is missing.
    pub(super) fn numbers(&self, key: &str) -> Result<Vec<f32>> {
        let numbers = self.read(key, usize::MAX, |reader, kind| match reader.item(kind)? {
            Value::Null => Ok(f32::NEG_INFINITY),
            value => Ok(value.as_f64().context("it is not a number")? as f32),
        })?;
        Ok(numbers.unwrap_or_default().0)
    }

    /// A small tensor of F32.
    pub(super) fn floats(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        let fits = tensor.kind == TensorType::F32 && tensor.bytes <= 4 * MAX_SETTING_LIST as u64;
        ensure!(fits, "`{}` is not a short list of F32", tensor.name);
        let bytes = &self.bytes[tensor.offset as usize..][..tensor.bytes as usize];
        Ok(bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes).into()).collect())
    }
}
