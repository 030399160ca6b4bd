//! An answer's body, streamed on with its echoes hidden.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};
use tokio::time::{Sleep, sleep};

use crate::broker::Scrubber;

/// How long the end of an unfinished line waits for more.
const PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Scrubbed {
    /// None once it has ended.
    source: Option<Incoming>,
    scrubber: Scrubber,
    pause: Option<Pin<Box<Sleep>>>,
    trailers: Option<HeaderMap>,
}

impl Scrubbed {
    pub(super) fn new(source: Incoming, scrubber: Scrubber) -> Self {
        Self {
            source: Some(source).filter(|it| !it.is_end_stream()),
            scrubber,
            pause: None,
            trailers: None,
        }
    }
}

impl Body for Scrubbed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while let Some(source) = &mut this.source {
            let bytes = match Pin::new(source).poll_frame(context)? {
                Poll::Pending => {
                    let Some(pause) = &mut this.pause else {
                        return Poll::Pending;
                    };
                    ready!(pause.as_mut().poll(context));
                    this.pause = None;
                    this.scrubber.release()
                }
                Poll::Ready(frame) => match frame.map(Frame::into_data) {
                    Some(Ok(data)) => {
                        let bytes = this.scrubber.push(&data);
                        this.pause = this.scrubber.is_holding().then(|| Box::pin(sleep(PAUSE)));
                        bytes
                    }
                    end => {
                        this.trailers = end.and_then(|it| it.err()?.into_trailers().ok());
                        this.source = None;
                        this.scrubber.finish()
                    }
                },
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes.into()))));
            }
        }
        Poll::Ready(this.trailers.take().map(|mut trailers| {
            this.scrubber.echoes.hide_in_headers(&mut trailers);
            Ok(Frame::trailers(trailers))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_none() && self.trailers.is_none()
    }
}
