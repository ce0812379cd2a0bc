"""The defence's rules that the sites apply as well as the server."""
