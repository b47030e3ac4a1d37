"""Getting outcomes in."""
