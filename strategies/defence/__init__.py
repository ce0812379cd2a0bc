"""The rules that name bad sites, and keep their contributions out of sums and means."""
