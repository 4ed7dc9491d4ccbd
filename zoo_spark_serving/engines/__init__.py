"""What runs a torch model, and at what precision. See docs/development.md for adding an engine."""
