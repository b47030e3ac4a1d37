"""What a user can ask for: one typed function each, which pages, the CLI and the server all call."""
