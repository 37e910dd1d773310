//! As much of HTTP/1.1 as the clients need.

use std::collections::BTreeMap;
use std::io::{BufRead, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::TOKEN;

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub query: String,
    pub range: Option<Range<usize>>,
    pub has_token: bool,
    pub has_login: bool,
    /// The bytes of the answer's body.
    pub sent: usize,
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub content: Arc<Vec<u8>>,
    /// The part of the content that is the body.
    pub part: Range<usize>,
    /// Before the body.
    pub pause: Duration,
    pub hangs_up: bool,
}

impl Request {
    pub(super) fn read(stream: impl BufRead) -> Option<Self> {
        let lines = stream.lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |wanted: &str| {
            let mut headers = lines.iter().filter_map(|line| line.split_once(": "));
            headers.find_map(|(name, value)| name.eq_ignore_ascii_case(wanted).then_some(value))
        };
        let range = header("range").and_then(|range| {
            let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
            Some(first.parse().ok()?..last.parse().map_or(usize::MAX, |last: usize| last + 1))
        });
        let mut words = lines.first()?.split(' ');
        let (method, target) = (words.next()?, words.next()?);
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Some(Self {
            method: method.into(),
            path: path.into(),
            query: query.into(),
            range,
            has_token: header("authorization") == Some(&format!("Bearer {TOKEN}")),
            has_login: header("authorization").is_some(),
            sent: 0,
        })
    }
}

impl Reply {
    pub fn ok(content: impl Into<Arc<Vec<u8>>>) -> Self {
        let content = content.into();
        Self {
            status: 200,
            headers: [("Content-Length", content.len().to_string())].into(),
            part: 0..content.len(),
            content,
            ..Self::default()
        }
    }

    pub fn redirect(location: String) -> Self {
        Self {
            status: 302,
            ..Self::ok(Vec::new())
        }
        .with("Location", location)
    }

    /// A careless server echoes the token.
    pub fn error(status: u16, code: &str) -> Self {
        let body = format!("<Error><Code>{code}</Code><Token>{TOKEN}</Token></Error>");
        Self {
            status,
            ..Self::ok(body.into_bytes())
        }
        .with("X-Error-Code", code)
        .with("X-Error-Message", TOKEN)
    }

    pub fn with(mut self, header: &'static str, value: impl ToString) -> Self {
        self.headers.insert(header, value.to_string());
        self
    }

    pub fn narrowed_to(self, range: Range<usize>) -> Self {
        let len = self.content.len();
        if range.start >= len {
            return Self::error(416, "InvalidRange");
        }
        let part = range.start..range.end.min(len);
        Self {
            status: 206,
            part: part.clone(),
            ..self
        }
        .with("Content-Length", part.len())
        .with(
            "Content-Range",
            format!("bytes {}-{}/{len}", part.start, part.end - 1),
        )
    }

    /// `None` if the connection ends with it.
    pub fn send(self, mut stream: &TcpStream, has_body: bool) -> Option<()> {
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"));
        let head = format!(
            "HTTP/1.1 {} X\r\n{}\r\n",
            self.status,
            headers.collect::<String>()
        );
        stream.write_all(head.as_bytes()).ok()?;
        if has_body {
            std::thread::sleep(self.pause);
            stream.write_all(&self.content[self.part]).ok()?;
        }
        (!self.hangs_up).then_some(())
    }
}
