//! The FUSE server behind a sandbox's workspace.
