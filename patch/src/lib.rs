//! A workspace's changes as a git patch, or as files.
