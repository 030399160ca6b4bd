//! Builds the guest's init, which the library carries inside it.

fn main() -> Result<(), keiki_toolchain::Error> {
    let init = keiki_embed::static_binary("keiki-init", "keiki-init");
    let digest = keiki_toolchain::sha256_file(&init)?;
    println!("cargo::rustc-env=GUEST_INIT={}", init.display());
    println!("cargo::rustc-env=GUEST_INIT_SHA256={digest}");
    Ok(())
}
