//! Keeps glibc's allocator from holding on to the memory of a burst. With another allocator, it does nothing.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub use glibc::*;
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub use other::*;

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    /// Left alone, there are eight for each core, and each keeps what was freed in it.
    pub fn limit_arenas(cores: usize) {
        set(libc::M_ARENA_MAX, (cores / 2).clamp(4, 32) as i32);
    }

    /// Left alone, glibc raises this to 32 MiB.
    pub fn map_large_blocks() {
        set(libc::M_MMAP_THRESHOLD, 1 << 20);
    }

    /// Gives free memory back to the system, which can take milliseconds, and only then drops `claim`.
    pub fn trim_and_drop(claim: impl Send + 'static) {
        let _ = std::thread::Builder::new().spawn(move || {
            // SAFETY: it only releases free pages, under the allocator's own locks.
            unsafe { libc::malloc_trim(0) };
            drop(claim);
        });
    }

    fn set(parameter: i32, value: i32) {
        // SAFETY: it only sets a threshold, under the allocator's own lock.
        unsafe { libc::mallopt(parameter, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod other {
    pub fn limit_arenas(_cores: usize) {}
    pub fn map_large_blocks() {}
    pub fn trim_and_drop(_claim: impl Send) {}
}
