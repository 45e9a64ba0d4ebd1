"""Modules on the start-up path avoid slow imports."""

import subprocess
import sys


def test_config_paths_does_not_import_yaml():
    code = "import sys, lever.config.paths; print('yaml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
