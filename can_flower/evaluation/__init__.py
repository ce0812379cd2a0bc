"""Accuracy, forgetting, confusions and calibration, as the server and the sites both compute them."""
