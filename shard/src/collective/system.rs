//! The system calls behind shared memory. Only Linux has them all; elsewhere one shard still runs.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// A file in memory, with no name in any file system.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn anonymous_file(label: &CStr) -> io::Result<File> {
    cfg_select! {
        target_os = "linux" => {
            // SAFETY: the label is a C string.
            let descriptor = checked(unsafe { libc::memfd_create(label.as_ptr(), libc::MFD_CLOEXEC) })?;
            // SAFETY: the descriptor is open, and nothing else owns it.
            Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) })
        }
        _ => Err(io::Error::other("several shards need Linux")),
    }
}

/// Holds the lock until this opening of the file is closed, by whatever means.
pub fn lock_byte(file: &File, index: usize) -> io::Result<()> {
    byte_lock(file, libc::F_OFD_SETLK, index).map(drop)
}

/// Whether another opening of the file holds the lock.
pub fn is_byte_locked(file: &File, index: usize) -> io::Result<bool> {
    Ok(byte_lock(file, libc::F_OFD_GETLK, index)?.l_type != libc::F_UNLCK as libc::c_short)
}

/// May return early, so callers look at the word again.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn sleep_while(word: &AtomicU32, value: u32, timeout: Duration) {
    #[cfg(target_os = "linux")]
    {
        let timeout =
            libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
        // SAFETY: the word and the timeout outlive the call, which writes to neither.
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &raw const timeout) };
    }
}

#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn wake_all(word: &AtomicU32) {
    #[cfg(target_os = "linux")]
    // SAFETY: only the word's address is used.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX)
    };
}

fn byte_lock(file: &File, command: libc::c_int, index: usize) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: index as _,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both lock commands take a pointer to a `flock`.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) })?;
    Ok(lock)
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
