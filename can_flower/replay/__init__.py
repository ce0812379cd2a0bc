"""CAN's equations and its synthesis loop. Internal."""
