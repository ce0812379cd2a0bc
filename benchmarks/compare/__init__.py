"""Whether two commits compute the same. Each runs through its own command line, so nothing here imports the product."""
