"""Windows over live streams, buffers and replay."""
