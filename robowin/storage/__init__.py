"""Where bytes come from, and memory that worker processes share."""
