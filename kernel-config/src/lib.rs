//! The guest kernel's configuration and build.
