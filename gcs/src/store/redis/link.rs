//! One open connection to Redis. The redis crate's own takes no server name, and no verifier of certificates.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use muster_common::tls::RedisTls;
use redis::{ConnectionLike, Parser, RedisResult, Value};

trait Stream: Read + Write + Send {}

impl<S: Read + Write + Send> Stream for S {}

pub struct Link {
    stream: Box<dyn Stream>,
    /// The same that is under `stream`.
    socket: TcpStream,
    parser: Parser,
}

impl Link {
    pub fn open(host: &str, port: u16, tls: Option<&RedisTls>, timeout: Duration) -> anyhow::Result<Self> {
        let mut socket = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in (host, port).to_socket_addrs()? {
            socket = socket.or_else(|_: io::Error| TcpStream::connect_timeout(&address, timeout));
        }
        let socket = socket?;
        socket.set_nodelay(true)?;
        set_timeout(&socket, timeout)?;
        let stream: Box<dyn Stream> = match tls {
            Some(tls) => Box::new(tls.wrap(socket.try_clone()?, host)?),
            None => Box::new(socket.try_clone()?),
        };
        Ok(Self { stream, socket, parser: Parser::new() })
    }

    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        set_timeout(&self.socket, timeout)
    }
}

fn set_timeout(socket: &TcpStream, timeout: Duration) -> io::Result<()> {
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))
}

impl ConnectionLike for Link {
    fn req_packed_command(&mut self, command: &[u8]) -> RedisResult<Value> {
        Ok(self.req_packed_commands(command, 0, 1)?.remove(0))
    }

    fn req_packed_commands(&mut self, commands: &[u8], skipped: usize, count: usize) -> RedisResult<Vec<Value>> {
        self.stream.write_all(commands)?;
        self.stream.flush()?;
        let replies = (0..skipped + count).map(|_| self.parser.parse_value(&mut self.stream));
        Ok(replies.collect::<RedisResult<Vec<_>>>()?.split_off(skipped))
    }

    // These three serve pools and clients for clusters. A link that fails is just dropped.

    fn get_db(&self) -> i64 {
        0
    }

    fn check_connection(&mut self) -> bool {
        true
    }

    fn is_open(&self) -> bool {
        true
    }
}
