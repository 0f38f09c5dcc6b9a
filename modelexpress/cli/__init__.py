"""The modelexpress command."""
