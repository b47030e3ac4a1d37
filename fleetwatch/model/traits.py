"""What detectors need to know of a step's text, kept in place of the text."""
