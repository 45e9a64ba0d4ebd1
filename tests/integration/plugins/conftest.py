import contextlib

import pytest
import yaml

from tests.support.fakes import FakeServerInstance


class PluginInstance(FakeServerInstance):
    def create_plugin_directory(self, tools, shipped=(), **keys):
        """Create a plugin directory. `shipped` maps its file names to their text."""
        directory, shipped = self._create_directory("source"), dict(shipped)
        for name, text in shipped.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(text)
        manifest = {"name": "kit", "version": "1", "files": list(shipped), "tools": tools, **keys}
        (directory / "plugin.yaml").write_text(yaml.safe_dump(manifest))
        return directory

    def install_plugin(self, *args, **keys):
        return self.send_request("plugin_install", folder=str(self.create_plugin_directory(*args, **keys)))

    def grant_tool(self, tool):
        for agent in (self.config["manager"], *self.config["workers"]):
            agent["obtain"].append({"tool": tool, "op": "*"})
        self.write()
        self.send_request("reload")


@pytest.fixture
def stopped_instance(tmp_path):
    with contextlib.closing(PluginInstance(tmp_path)) as instance:
        yield instance


@pytest.fixture(scope="module")
def running_instance(tmp_path_factory):
    with contextlib.closing(PluginInstance(tmp_path_factory.mktemp("hub"))) as instance:
        yield instance.up()
