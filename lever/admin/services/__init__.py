"""The handlers of the admin methods, one service for each area."""
