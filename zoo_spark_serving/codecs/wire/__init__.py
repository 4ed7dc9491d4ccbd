"""The encodings that several formats are built on: JSON, base64, protobuf, Arrow IPC and image files."""
