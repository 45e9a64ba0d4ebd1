"""lever-tool-whisper: speech to text on this machine, for the owner's dictation and for agents' audio files."""

from lever_tool_whisper.tool import main, make_tool

__all__ = ["main", "make_tool"]
