"""Entity tagging."""
