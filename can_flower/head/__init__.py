"""The Gaussian head and its patch filters: their equations, and the exchanges that feed them."""
