//! What the stand-in answers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::wire::{Reply, Request};
use super::{Fault, File, State, TOKEN, commit_id, is_large};

impl State {
    pub(super) fn reply(&mut self, request: &Request, storage_port: u16) -> Reply {
        let path = request.path.replace("%20", " ");
        if let Fault::Down(status) = self.fault {
            return Reply::error(status, "");
        }
        if path.contains("org/absent") {
            return Reply::error(401, "RepoNotFound");
        }
        let newest = self.commits.len() - 1;
        let signature = format!("signature={}{TOKEN}", self.signature);
        let storage = format!("http://127.0.0.1:{storage_port}/storage/resolve");
        if let Some(name) = path.strip_prefix("/web/") {
            return self.bytes(request, newest, name);
        }
        if let Some(name) = path.strip_prefix("/moved/") {
            return Reply::redirect(format!(
                "{storage}/{}/{name}?{signature}",
                commit_id(newest)
            ));
        }
        if let Some((_, revision)) = path.split_once("/revision/") {
            return self.listing(revision);
        }
        if path.starts_with("/api/") && path.contains("/tree/") {
            return self.tree(newest);
        }
        let Some((place, file)) = path.split_once("/resolve/") else {
            return Reply::error(404, "");
        };
        let (revision, name) = file.split_once('/').unwrap();
        let commit = self.commit_of(revision).unwrap();
        match place {
            "/storage" if request.query == signature => self.bytes(request, commit, name),
            "/storage" => Reply::error(403, ""),
            _ if self.fault == Fault::Gated && !request.has_token => Reply::error(401, "GatedRepo"),
            _ => self.announcement(
                request,
                commit,
                name,
                format!("{storage}/{}/{name}?{signature}", commit_id(commit)),
            ),
        }
    }

    fn commit_of(&self, revision: &str) -> Option<usize> {
        let newest = ["main", "refs%2Fpr%2F1"]
            .contains(&revision)
            .then_some(self.commits.len() - 1);
        (0..self.commits.len())
            .find(|&number| commit_id(number) == revision)
            .or(newest)
    }

    fn listing(&self, revision: &str) -> Reply {
        let Some(number) = self.commit_of(revision) else {
            return Reply::error(404, "RevisionNotFound");
        };
        let siblings: Vec<_> = self.commits[number]
            .keys()
            .map(|name| json!({"rfilename": name}))
            .collect();
        let listing = json!({"id": "org/name", "sha": commit_id(number), "siblings": siblings});
        Reply::ok(listing.to_string().into_bytes())
    }

    /// For huggingface_hub.
    fn tree(&self, commit: usize) -> Reply {
        let entry = |(name, file): (&String, &File)| json!({"type": "file", "path": name, "size": file.content.len(), "oid": file.hash});
        Reply::ok(
            serde_json::to_vec(&Vec::from_iter(self.commits[commit].iter().map(entry))).unwrap(),
        )
    }

    fn announcement(
        &self,
        request: &Request,
        commit: usize,
        name: &str,
        location: String,
    ) -> Reply {
        let Some(File { content, hash }) = self.commits[commit].get(name) else {
            return Reply::error(404, "EntryNotFound");
        };
        let etag = format!("\"{hash}\"");
        let reply = match &request.range {
            _ if is_large(name) => Reply::redirect(location)
                .with("X-Linked-Etag", etag)
                .with("X-Linked-Size", content.len()),
            Some(range) => Reply::ok(content.clone())
                .with("ETag", etag)
                .narrowed_to(range.clone()),
            None => Reply::ok(content.clone()).with("ETag", etag),
        };
        let reply = reply.with("X-Repo-Commit", commit_id(commit));
        match self.fault {
            Fault::Header(header, value) => reply.with(header, value),
            _ => reply,
        }
    }

    fn bytes(&mut self, request: &Request, commit: usize, name: &str) -> Reply {
        let Some(File { content, hash }) = self.commits[commit].get(name) else {
            return Reply::error(404, "NoSuchKey");
        };
        let is_struck = self.struck.contains(&self.requests_for_bytes);
        self.requests_for_bytes += 1;
        let fault = if is_struck { self.fault } else { Fault::None };
        let mut reply = Reply::ok(content.clone());
        if fault != Fault::WithoutEtag {
            reply = reply
                .with("ETag", format!("\"{hash}\""))
                .with("Last-Modified", "Fri, 01 Jan 2027 00:00:00 GMT");
        }
        let mut reply = match (request.range.clone(), fault) {
            (None, _) | (_, Fault::IgnoresRanges) => reply,
            (Some(range), Fault::ShiftsRanges) => reply.narrowed_to(range.start + 1..range.end),
            (Some(range), _) => reply.narrowed_to(range),
        };
        match fault {
            Fault::ErrorPage(status) => return Reply::error(status, "Planted"),
            Fault::WrongBytes => *Arc::make_mut(&mut reply.content).last_mut().unwrap() ^= 1,
            Fault::Cut | Fault::CutUnannounced => (reply.part, reply.hangs_up) = (0..0, true),
            Fault::CutHalfway => {
                reply.part.end -= reply.part.len() / 2;
                reply.hangs_up = true;
            }
            Fault::ManyEtags => {
                reply = reply.with("ETag", format!("\"{}\"", self.requests_for_bytes))
            }
            Fault::Busy => {
                self.busy_until.retain(|&end| end > Instant::now());
                if self.busy_until.len() >= 2 {
                    return Reply::error(429, "");
                }
                reply.pause = Duration::from_millis(200);
                self.busy_until.push(Instant::now() + reply.pause);
            }
            Fault::Stalls => reply.pause = Duration::from_secs(600),
            Fault::Slow => reply.pause = Duration::from_millis(500),
            _ => {}
        }
        if fault == Fault::CutUnannounced {
            reply.headers.remove("Content-Length");
        }
        reply
    }
}
