"""The driver's part in streams: frames in order, and bundles with several entries. docs/streams.md is the guide."""
