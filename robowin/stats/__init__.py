"""Statistics: their values, and measuring them."""
