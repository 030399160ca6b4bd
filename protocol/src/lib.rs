//! The frames that a host and keiki's guest init exchange.
