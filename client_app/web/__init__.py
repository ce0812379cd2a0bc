"""`can-flower app`: a model's HTTP API, and the page on which a site's people label and review pictures."""
