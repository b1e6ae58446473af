//! The socket on which a server shows that it is ready.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{self, UnixStream};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Error, Result, bail, ensure};

/// A server is ready once it accepts a connection here. Parses from `tcp:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ready {
    /// A port of the loopback interface, in IPv4 or IPv6.
    Tcp(u16),
    /// A Unix stream socket.
    Unix(PathBuf),
}

impl Ready {
    /// Connects, and hangs up without a word.
    pub(super) fn accepts(&self) -> bool {
        let at = |address: SocketAddr| {
            let stream = TcpStream::connect_timeout(&address, Duration::from_secs(1));
            // With nobody listening, a socket that happens to get the same port connects to itself.
            stream.and_then(|stream| stream.local_addr()).is_ok_and(|own| own != address)
        };
        let loopback: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        match self {
            Self::Tcp(port) => loopback.into_iter().any(|host| at(SocketAddr::new(host, *port))),
            Self::Unix(path) => UnixStream::connect(path).is_ok(),
        }
    }

    /// Makes sure that the load will reach no other server than the one about to start.
    pub(super) fn claim(&self) -> Result<Claim<'_>> {
        ensure!(!self.accepts(), "something already accepts on {self}; stop it, or give the server another address");
        Ok(Claim(match self {
            Self::Unix(path) if path.symlink_metadata().is_err() => Some(path),
            _ => None,
        }))
    }
}

/// Removes a socket that the server made and left, which would keep it from starting again.
pub(super) struct Claim<'r>(Option<&'r Path>);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let is_socket = |path: &&Path| path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
        let _ = self.0.filter(is_socket).map(fs::remove_file);
    }
}

impl FromStr for Ready {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':') {
            Some(("tcp", port)) => {
                let port = port.parse().ok().filter(|&port| port > 0);
                port.map(Self::Tcp).context("tcp: takes only a port from 1 to 65535; the host is always loopback")
            }
            Some(("unix", path)) if !path.is_empty() => {
                ensure!(!path.contains("{}"), "the socket's path cannot hold {{}}");
                net::SocketAddr::from_pathname(path).context("no socket can have this path")?;
                Ok(Self::Unix(path.into()))
            }
            _ => bail!("write tcp:PORT or unix:PATH"),
        }
    }
}

impl fmt::Display for Ready {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(port) => write!(out, "tcp:{port}"),
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
        }
    }
}
