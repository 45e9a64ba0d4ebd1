"""lever-tool-db: read-only access to chosen tables of one SQLite database."""

from lever_tool_db.tool import main, make_tool

__all__ = ["main", "make_tool"]
