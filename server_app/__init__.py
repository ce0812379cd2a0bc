"""Runs a federation."""
