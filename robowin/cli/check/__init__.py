"""`robowin check`: everything that is wrong with a dataset."""
