//! The driver's calls, on the host. Tensors are candle's CPU ones, and `emulator/blocks.cpp` runs the kernels.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};

use crate::arguments::{Buffer, Strided};
use crate::driver::{Command, Driver, Kernel, Memory};

/// The emulated GPU's memory, of which the process's peak size counts as used.
const MEMORY_BYTES: u64 = 3 << 29;

/// The fibers and shared memory are static.
static TURN: Mutex<()> = Mutex::new(());

unsafe extern "C" {
    fn tengen_emulate(
        name: *const c_char,
        grid_x: u32,
        grid_y: u32,
        threads: u32,
        arguments: *const u64,
        bytes: u64,
        in_reverse: bool,
        barrier_to_skip: *const c_char,
    ) -> *const c_char;
}

pub struct Emulator {
    skip: CString,
    /// Goes up with each launch. Its bits decide the threads' order, which no period of launches keeps fixed.
    launches: Cell<u32>,
}

impl Emulator {
    pub fn new(skip: &str) -> Result<Self> {
        Ok(Self { skip: CString::new(skip)?, launches: Cell::new(0) })
    }
}

impl Driver for Emulator {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    /// Few, so that blocks which loop over their work do.
    fn multiprocessors(&self) -> usize {
        2
    }

    fn memory(&self) -> Result<Memory> {
        // SAFETY: zeros are a valid `rusage`, and the call only fills it in.
        let usage = unsafe {
            let mut usage: libc::rusage = mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &raw mut usage);
            usage
        };
        Ok(Memory { free: MEMORY_BYTES.saturating_sub(usage.ru_maxrss as u64 * 1024), total: MEMORY_BYTES })
    }

    fn trim(&self) -> Result<()> {
        Ok(())
    }

    /// Poisoned, so that reading what was never written shows.
    fn allocate(&self, count: usize, dtype: DType) -> Result<Tensor> {
        Ok(match dtype {
            DType::BF16 => Tensor::from_vec(vec![bf16::NAN; count], count, &Device::Cpu)?,
            DType::F16 => Tensor::from_vec(vec![f16::NAN; count], count, &Device::Cpu)?,
            DType::F32 => Tensor::from_vec(vec![f32::NAN; count], count, &Device::Cpu)?,
            DType::U32 => Tensor::from_vec(vec![0xdead_beef_u32; count], count, &Device::Cpu)?,
            other => bail!("no kernel takes {other:?}"),
        })
    }

    fn upload(&self, words: &[u32], target: &Buffer) -> Result<()> {
        // SAFETY: the buffer keeps its tensor alive and has room, and nothing else is using it.
        unsafe { ptr::copy_nonoverlapping(words.as_ptr(), target.address as *mut u32, words.len()) };
        Ok(())
    }

    fn download(&self, source: &Buffer, words: &mut [u32]) -> Result<()> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(words);
        // SAFETY: the buffer keeps its tensor alive, and has as many bytes.
        unsafe { ptr::copy_nonoverlapping(source.address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn launch(&self, kernel: Kernel, arguments: &[u64]) -> Result<()> {
        if self.skips(kernel.name) {
            return Ok(());
        }
        let (name, bytes) = (CString::new(kernel.symbol())?, size_of_val(arguments) as u64);
        let [x, y, threads] = [kernel.grid[0], kernel.grid[1], kernel.threads].map(|count| count as u32);
        let in_reverse = self.launches.replace(self.launches.get().wrapping_add(1)).count_ones() % 2 == 1;
        let (arguments, skip) = (arguments.as_ptr(), self.skip.as_ptr());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: this is the only launch. The callee checks the size of the arguments, and every access against
        // its buffer, whose tensor the command keeps alive.
        let error =
            unsafe { tengen_emulate(name.as_ptr(), x, y, threads, arguments, bytes, in_reverse, skip) };
        if !error.is_null() {
            // SAFETY: the text ends in a zero, and lasts until the next launch.
            bail!("{}", unsafe { CStr::from_ptr(error) }.to_string_lossy());
        }
        Ok(())
    }

    fn gemm(&self, x: &Strided, weights: &Strided, out: &Strided) -> Result<()> {
        let wide =
            |matrix: &Strided| -> Result<_> { Ok(matrix.tensor()?.contiguous()?.to_dtype(DType::F32)?) };
        let (product, out) = (wide(x)?.matmul(&wide(weights)?.t()?)?, out.tensor()?);
        // Row by row, since `out` may be some columns of a wider matrix.
        let product = product.to_dtype(out.dtype())?;
        Ok((0..out.dim(0)?).try_for_each(|row| out.get(row)?.slice_set(&product.get(row)?, 0, 0))?)
    }

    fn capture(&self, commands: Vec<Command>) -> Result<Command> {
        let skipped = self.skips("graph").into();
        Ok(Box::new(move |driver| commands.iter().skip(skipped).try_for_each(|command| command(driver))))
    }

    fn skips(&self, name: &str) -> bool {
        self.skip.as_bytes() == name.as_bytes()
    }
}
