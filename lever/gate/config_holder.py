"""The current config, and the listeners that react when an input of authorization changes."""

from collections.abc import Callable

from lever.config.schema import Config

ChangeListener = Callable[[str | None], None]  # receives the affected tool's name, or None for all tools


class ConfigHolder:
    """Holds the current config. Whoever replaces `config` in a serving broker then calls `notify_listeners`."""

    __slots__ = ("_listeners", "config")

    def __init__(self, config: Config) -> None:
        self.config = config
        self._listeners: list[ChangeListener] = []

    def add_listener(self, listener: ChangeListener) -> None:
        """Register `listener`. Listeners run synchronously, in the order of registration."""
        self._listeners.append(listener)

    def notify_listeners(self, tool: str | None = None) -> None:
        """Report a reload or a revocation or, with `tool`, a change of that tool's listing or approved definitions."""
        for listener in self._listeners:
            listener(tool)
