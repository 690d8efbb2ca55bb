"""A plugin in the user's home, on the real vLLM."""

from sparkserve.flags.table import locked_table
from sparkserve.protocol.state import boot_logs
from tests.support.serving import Cli, assert_chats

PLUGIN = {
    "mod.toml": f'name = "mine"\nsummary = "Mine"\nvllm = "{locked_table().vllm}"\n'
    'register = "sparkserve_mods.mine:register"\n',
    "__init__.py": "def register():\n    print('The plugin of the home is on.', flush=True)\n",
}


def test_vllm_loads_it_for_a_recipe_that_extends_the_demo(tmp_path):
    cli = Cli(tmp_path)
    cli.env_file.write_text("MEMORY_GUARD_MIB=1\n")  # other work on the machine must not trip it
    (plugin := cli.home / "mods/sparkserve_mods/mine").mkdir(parents=True)
    for name, text in PLUGIN.items():
        (plugin / name).write_text(text)
    (cli.home / "recipes").mkdir()
    (cli.home / "recipes/with-mine.yaml").write_text("extends: demo\nmods: [cpu-engine, mine]\n")
    with cli.serving("with-mine", "--native") as start:
        assert_chats(start.url)
        assert "The plugin of the home is on." in boot_logs(cli.state / "with-mine")[-1].read_text()
