"""sparkserve's vLLM plugins. A folder with a `mod.toml` is a mod; the others are shared by mods."""
