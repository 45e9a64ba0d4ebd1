"""Select which of an agent's ops and skills to expose. Routing only hides entries; it never affects authorization."""
