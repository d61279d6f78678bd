//! A released name for tokio's Unix stream, which is what the router and the shards use.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

pub struct Socket(UnixStream);

impl Socket {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self(stream))
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.get_mut().0).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().0).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().0).poll_shutdown(cx)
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
