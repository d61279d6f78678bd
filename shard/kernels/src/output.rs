//! Lets the tasks of one job write to different parts of one buffer.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use crate::pool::Pool;

/// Less work than this is not worth another thread's time.
pub(crate) const TASK_ELEMENTS: usize = 4096;

/// A mutable buffer that several threads write, each to parts that no other touches.
pub(crate) struct SharedMut<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the methods that reach the elements require that no two threads reach the same one.
unsafe impl<T: Send> Sync for SharedMut<'_, T> {}

impl<'a, T> SharedMut<'a, T> {
    pub fn new(buffer: &'a mut [T]) -> Self {
        Self { start: buffer.as_mut_ptr(), len: buffer.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other reference to any of `range` may exist while the result does.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the borrowed buffer, and the caller has it to itself.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// A vector that `write` fills, with no serial pass to zero it first.
///
/// # Safety
/// `write` must initialise all `len` elements.
pub(crate) unsafe fn written_by<T>(len: usize, write: impl FnOnce(&SharedMut<MaybeUninit<T>>)) -> Vec<T> {
    let mut buffer = Vec::with_capacity(len);
    write(&SharedMut::new(&mut buffer.spare_capacity_mut()[..len]));
    // SAFETY: the caller's promise.
    unsafe { buffer.set_len(len) };
    buffer
}

impl Pool {
    /// `rows` rows of `width` values. `fill` gets each row's index and its zeroed values.
    pub fn fill_rows<T: bytemuck::Pod + Send>(
        &self,
        rows: usize,
        width: usize,
        fill: impl Fn(usize, &mut [T]) + Sync,
    ) -> Vec<T> {
        let rows_per_task = TASK_ELEMENTS.div_ceil(width.max(1));
        let write = |out: &SharedMut<MaybeUninit<T>>| {
            self.run(rows.div_ceil(rows_per_task), &|task| {
                for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
                    // SAFETY: a row belongs to one task.
                    let values = unsafe { out.part(row * width..(row + 1) * width) };
                    values.fill(MaybeUninit::zeroed());
                    // SAFETY: just zeroed, which is a value of any `Pod` type.
                    fill(row, unsafe { values.assume_init_mut() });
                }
            })
        };
        // SAFETY: the tasks cover every row.
        unsafe { written_by(rows * width, write) }
    }

    /// Runs `task` on each `size` elements of `buffer`, with the chunk's index.
    pub fn for_chunks<T: Send>(&self, buffer: &mut [T], size: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let len = buffer.len();
        let buffer = SharedMut::new(buffer);
        self.run(len.div_ceil(size), &|index| {
            // SAFETY: a chunk belongs to one task.
            task(index, unsafe { buffer.part(index * size..len.min((index + 1) * size)) })
        });
    }
}
