"""What is shown to a user: the HTML reports of one run and of several, an evaluation, and predictions."""
