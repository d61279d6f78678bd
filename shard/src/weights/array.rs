//! A tensor's bytes in a file. They are mapped only while they are being read, so files never stay resident.

use std::fs::File;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use memmap2::{Advice, Mmap, MmapOptions};

#[derive(Clone)]
pub struct Array {
    pub file: Rc<File>,
    pub offset: u64,
    pub bytes: usize,
}

impl Array {
    /// Maps all of it, and reads ahead the part that is `wanted`.
    pub fn map(&self, wanted: Range<usize>) -> Result<Mmap> {
        // SAFETY: the range was checked against the file's size, and any bytes are valid weights. A file
        // that is cut while it is being loaded ends the process, which is all that an error would do.
        let mapped = unsafe { MmapOptions::new().offset(self.offset).len(self.bytes).map(&*self.file) };
        let mapped = mapped.context("cannot map the weights")?;
        // A refusal only costs speed.
        let advice = cfg_select! { target_os = "linux" => Advice::PopulateRead, _ => Advice::WillNeed };
        let _ = mapped.advise_range(advice, wanted.start, wanted.len());
        Ok(mapped)
    }

    pub fn map_all(&self) -> Result<Mmap> {
        self.map(0..self.bytes)
    }
}
