"""Frame tables: episodes of rows, whatever stores them."""
