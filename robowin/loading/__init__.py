"""Order, sharding, resume and prefetch."""
