//! Runs untrusted code in clones of a warm microVM.
