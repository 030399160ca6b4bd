//! Keeps the lookup of host names inside a static program.
//!
//! A static glibc still loads the plug-ins that `/etc/nsswitch.conf` names, such as systemd's and
//! Avahi's, and they can crash it. `/etc/hosts` and DNS are built in.

/// Has this process look up hosts only in `/etc/hosts` and DNS, if it is static.
pub fn use_built_in_lookups() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    #[expect(unsafe_code, reason = "glibc has no safe interface for this")]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: the declaration is that of <nss.h>, and both strings end in NUL and are static.
        // Callers run it before their first lookup. If it fails, lookups stay as they were.
        ONCE.call_once(|| unsafe {
            __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
        });
    }
}
