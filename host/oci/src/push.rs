//! Puts an image into a registry.
//!
//! A blob's digest must be known to ask whether the registry has it, and a failed upload must be
//! sent again, so each layer is compressed to a file first. Nothing holds a time, so the same
//! content gets the same digests. The manifest goes last: until then the tag means what it did.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use keiki_toolchain::Job;
use serde_json::{Value, json};

use crate::digest::{Digest, Hasher};
use crate::error::{Error, Result, cannot, heed};
use crate::image::check_layer_limit;
use crate::manifest::{Kind, OCI_CONFIG, OCI_GZIP_LAYER, OCI_MANIFEST};
use crate::registry::{Body, Registry};
use crate::stream::Span;
use crate::{Config, Reference, Settings};

const BUFFER_BYTES: usize = 128 << 10;

/// Writes the layer with the given index as a tar file, uncompressed and the same every time.
pub type WriteLayer<'a> = dyn FnMut(usize, &mut dyn Write) -> io::Result<()> + 'a;

/// Pushes an ordinary OCI image for linux/amd64, and returns its manifest's digest. `write_layer`
/// is called once for each layer, lowest first. `scratch` needs room for the largest, gzipped.
pub fn push(
    to: &Reference,
    config: &Config,
    layers: usize,
    write_layer: &mut WriteLayer,
    scratch: &Path,
    job: &Job,
) -> Result<String> {
    let settings = Settings::from_env();
    push_with(to, config, layers, write_layer, scratch, &settings, job)
}

/// [`push`] with settings that are not the environment's.
pub fn push_with(
    to: &Reference,
    config: &Config,
    layers: usize,
    write_layer: &mut WriteLayer,
    scratch: &Path,
    settings: &Settings,
    job: &Job,
) -> Result<String> {
    let mut push = || {
        if to.is_pinned() {
            let advice = "a digest follows from what is pushed: give only a tag";
            return Err(Error::Invalid(advice.into()));
        }
        check_layer_limit(layers)?;
        let registry = Registry::connect(to, "pull,push", settings, job)?;
        let (mut descriptors, mut diff_ids) = (Vec::new(), Vec::new());
        for index in 0..layers {
            let name = format!("layer {} of {layers}", index + 1);
            job.step(&format!("compressing {name}"));
            let (diff_id, digest, span) = compress(|out| write_layer(index, out), scratch, job)?;
            diff_ids.push(diff_id.to_string());
            descriptors.push(descriptor(OCI_GZIP_LAYER, &digest, span.bytes));
            let step = format!("pushing {name}");
            registry.put_blob(&digest, &Body::File { span, step }, job)?;
        }
        finish(&registry, config, &descriptors, &diff_ids, job)
    };
    push().map_err(|error| error.about("push", to))
}

fn finish(
    registry: &Registry,
    config: &Config,
    layers: &[Value],
    diff_ids: &[String],
    job: &Job,
) -> Result<String> {
    job.step("pushing the manifest");
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": config,
        "rootfs": { "type": "layers", "diff_ids": diff_ids },
    });
    let config = config.to_string().into_bytes();
    let (digest, bytes) = (Digest::of(&config), config.len() as u64);
    Kind::CONFIG.check(bytes)?;
    registry.put_blob(&digest, &Body::Bytes(config), job)?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": OCI_MANIFEST,
        "config": descriptor(OCI_CONFIG, &digest, bytes),
        "layers": layers,
    });
    let manifest = manifest.to_string().into_bytes();
    registry.put_manifest(&manifest, job)?;
    Ok(Digest::of(&manifest).to_string())
}

fn descriptor(media_type: &str, digest: &Digest, bytes: u64) -> Value {
    json!({ "mediaType": media_type, "digest": digest.to_string(), "size": bytes })
}

/// Returns the digest of what `write` wrote, the digest of its gzipped form, and that form.
fn compress(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    scratch: &Path,
    job: &Job,
) -> Result<(Digest, Digest, Span)> {
    let file = tempfile::tempfile_in(scratch).map_err(cannot("write to", scratch))?;
    let (mut plain, mut gzipped) = (Hasher::default(), Hasher::default());
    let to_file = Sink(|content: &[u8]| {
        gzipped.update(content);
        let written = (&file).write_all(content);
        Ok(written.map_err(cannot("write to", scratch))?)
    });
    let mut encoder = GzEncoder::new(to_file, Compression::fast());
    let to_encoder = Sink(|content: &[u8]| {
        heed(job)?;
        plain.update(content);
        encoder.write_all(content)
    });
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, to_encoder);
    let written = write(&mut out).and_then(|()| out.flush());
    // The caller may have wrapped the error that told it to stop.
    heed(job)?;
    written?;
    drop(out);
    encoder.finish()?;
    Ok((plain.digest(), gzipped.digest(), Span::whole(file)?))
}

/// A writer that passes on no flush, since one would change what gzip makes of the same bytes.
struct Sink<F>(F);

impl<F: FnMut(&[u8]) -> io::Result<()>> Write for Sink<F> {
    fn write(&mut self, content: &[u8]) -> io::Result<usize> {
        (self.0)(content).map(|()| content.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
