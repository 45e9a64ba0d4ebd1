"""lever-tool-tts: reads text aloud for the owner, with a Piper voice."""

from lever_tool_tts.tool import main, make_tool

__all__ = ["main", "make_tool"]
