//! Templates and the sandboxes cloned from them.
