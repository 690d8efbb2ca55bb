"""sparkserve's vLLM plugins. A folder with a `mod.toml` is a mod; the others are shared by mods."""

from sparkserve.base.paths import plugin_folders

# In native mode the user's own mods stay in their home. An image holds them beside ours.
__path__ += [str(folder) for folder in plugin_folders()[1:]]
