"""Answers to the exchanges that need no method's learner."""
