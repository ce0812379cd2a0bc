"""A site's host: `can-flower join`, and what it checks first."""
