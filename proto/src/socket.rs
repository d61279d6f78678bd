//! A Unix socket that wakes its thread only when there is something to do.
//!
//! Tokio's own stream always listens for room to write, and Linux reports new room whenever the peer
//! reads. That doubles the wake-ups of a step, on the cores that the forward pass is about to need.

use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tonic::transport::server::Connected;

/// Room is zeroed before each read, so a large buffer is not offered whole.
const MOST_READ_BYTES: usize = 16 << 10;

pub struct Socket {
    stream: AsyncFd<UnixStream>,
    /// A second handle that listens for room, for as long as a write is blocked.
    blocked: Option<AsyncFd<UnixStream>>,
}

impl Socket {
    pub fn new(stream: tokio::net::UnixStream) -> io::Result<Self> {
        Ok(Self { stream: register(stream.into_std()?, Interest::READABLE)?, blocked: None })
    }
}

fn register(stream: UnixStream, interest: Interest) -> io::Result<AsyncFd<UnixStream>> {
    // SAFETY: the stream owns its descriptor, and nothing in this module closes or replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(stream, interest) }?)
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.stream.poll_read_ready(context))?;
            let room = buffer.initialize_unfilled_to(buffer.remaining().min(MOST_READ_BYTES));
            if let Ok(read) = guard.try_io(|stream| stream.get_ref().read(room)) {
                let read = read?;
                // A short read has drained the socket, which saves the call that would say so.
                if 0 < read && read < room.len() {
                    guard.clear_ready();
                }
                buffer.advance(read);
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, blocked } = &mut *self;
        loop {
            match stream.get_ref().write_vectored(parts) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => {
                    *blocked = None;
                    return Poll::Ready(outcome);
                }
            }
            let listener = match blocked {
                Some(listener) => listener,
                None => blocked.insert(register(stream.get_ref().try_clone()?, Interest::WRITABLE)?),
            };
            ready!(listener.poll_write_ready(context))?.clear_ready();
        }
    }

    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.stream.get_ref().shutdown(Shutdown::Write))
    }
}

impl Connected for Socket {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_message_larger_than_the_kernels_buffer_arrives_whole() -> io::Result<()> {
        let (near, far) = tokio::net::UnixStream::pair()?;
        let (mut near, mut far) = (Socket::new(near)?, Socket::new(far)?);
        let (sent, mut received) = (b"0123456".repeat(1 << 20), Vec::new());
        let send = async {
            near.write_all(&sent).await?;
            near.shutdown().await
        };
        tokio::try_join!(send, far.read_to_end(&mut received))?;
        assert!(sent == received);
        Ok(())
    }
}
