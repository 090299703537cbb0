"""Long work, divided into parts that run on this machine's cores or on a Ray cluster."""
