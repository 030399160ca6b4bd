//! PID 1 of a keiki guest.
