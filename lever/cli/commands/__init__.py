"""One module for each command, holding a click command named `command`.

Adding a module adds the command: `service_host.py` is `lever service-host`, and `import_.py` is `lever import`.
"""
