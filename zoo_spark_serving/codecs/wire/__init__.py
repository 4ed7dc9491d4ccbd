"""The encodings that several formats share."""
