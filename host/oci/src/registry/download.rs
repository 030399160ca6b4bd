//! A blob as one stream, over as many connections as it takes.

use std::io::{self, Read};

use keiki_toolchain::Job;
use ureq::http::Method;

use super::Registry;
use super::http::Response;
use super::retry::retrying;
use crate::digest::Digest;
use crate::error::{Error, Result};

pub(crate) struct Download<'a> {
    registry: &'a Registry,
    job: Job<'a>,
    digest: Digest,
    bytes: u64,
    /// How much the reader has been given.
    given: u64,
    /// The answer being read, and how far into the blob it has got.
    current: Option<(Response, u64)>,
    /// Whether to ask only for the rest. If not, what was given already is skipped.
    use_range: bool,
}

impl<'a> Download<'a> {
    pub(super) fn start(
        registry: &'a Registry,
        digest: &Digest,
        bytes: u64,
        job: &Job<'a>,
    ) -> Result<Self> {
        let mut download = Self {
            registry,
            job: *job,
            digest: digest.clone(),
            bytes,
            given: 0,
            current: None,
            use_range: true,
        };
        download.current = Some(retrying(&registry.settings, job, || download.request())?);
        Ok(download)
    }

    /// Always asks the registry, since the address that it redirected to may have expired.
    fn request(&mut self) -> Result<(Response, u64)> {
        let path = format!("blobs/{}", self.digest);
        let request = self.registry.request(Method::GET, &path)?;
        if self.given > 0 && self.use_range {
            let range = format!("bytes={}-", self.given);
            let ranged = request.clone().header("range", range);
            match self.registry.send(&ranged, &self.job) {
                Ok(response) if response.status != 206 => return self.whole(response),
                Ok(response) => {
                    if let Some(start) = range_start(&response).filter(|at| *at <= self.given) {
                        return Ok((response, start));
                    }
                }
                Err(Error::Status { status: 416, .. }) => {}
                Err(error) => return Err(error),
            }
            self.use_range = false;
        }
        self.whole(self.registry.send(&request, &self.job)?)
    }

    fn whole(&self, response: Response) -> Result<(Response, u64)> {
        match response.header("content-length").parse::<u64>() {
            Ok(bytes) if bytes != self.bytes => Err(self.digest.wrong_size(self.bytes)),
            _ => Ok((response, 0)),
        }
    }

    /// Reads something new. After a failure there is no current answer.
    fn attempt(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let (mut response, mut at) = match self.current.take() {
            Some(current) => current,
            None => self.request()?,
        };
        loop {
            let to_skip = (self.given - at).min(buffer.len() as u64) as usize;
            let room = if to_skip > 0 { to_skip } else { buffer.len() };
            let count = response.read(buffer.split_at_mut(room).0, &self.job)?;
            at += count as u64;
            if count == 0 {
                return Err(Error::Connection {
                    host: response.url.authority(),
                    reason: format!("it hung up in the middle of {}", self.digest),
                });
            }
            if to_skip == 0 {
                self.given = at;
                self.current = Some((response, at));
                return Ok(count);
            }
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() || self.given >= self.bytes {
            return Ok(0);
        }
        // The count starts anew with each read, so a poor link gets there while it makes progress.
        let (registry, job) = (self.registry, self.job);
        Ok(retrying(&registry.settings, &job, || self.attempt(buffer))?)
    }
}

fn range_start(response: &Response) -> Option<u64> {
    let range = response.header("content-range").strip_prefix("bytes ")?;
    range.split_once('-')?.0.parse().ok()
}
