"""Where bytes come from, and memory that processes share."""
