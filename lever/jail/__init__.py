"""The documented import path of `lever.jail.launch.start`. The implementation is in `lever.sandbox.jail`."""
