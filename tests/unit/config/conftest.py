import textwrap

import pytest

from lever.common.errors import ConfigError
from lever.config import load_config


class ConfigDirectory:
    def __init__(self, root):
        self.root = root
        self.path = root / "lever.yaml"

    def write(self, name, text="", mode=0o644):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        path.chmod(mode)
        return path

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(target)

    def load(self, text=None):
        if text is not None:
            self.write("lever.yaml", text)
        return load_config(self.path)

    def get_load_error(self, text=None):
        with pytest.raises(ConfigError) as caught:
            self.load(text)
        assert caught.value.hint
        return str(caught.value)

    def tool(self, keys):
        return self.load(self.with_server(keys)).tools["t"]

    def get_tool_error(self, keys):
        error = self.get_load_error(self.with_server(keys))
        assert error.startswith("lever.yaml:4: ")
        return error

    @staticmethod
    def with_server(keys):
        """A config whose one tool, `t`, is on line 4."""
        return f"name: shop\nbroker:\n  tools:\n    - {{name: t, {keys}}}\n"

    def with_tool(self, keys):
        return self.with_server(f"transport: captool, {keys}")


@pytest.fixture
def instance(tmp_path):
    return ConfigDirectory(tmp_path.resolve())
