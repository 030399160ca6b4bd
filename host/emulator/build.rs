//! Builds the agent, which the library embeds.

fn main() {
    let agent = keiki_embed::static_binary("keiki-emulator-agent", "keiki-emulator-agent");
    println!("cargo::rustc-env=AGENT_BINARY={}", agent.display());
}
