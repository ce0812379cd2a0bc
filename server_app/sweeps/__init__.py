"""Methods × settings × seeds: the file, the running and the tables."""
