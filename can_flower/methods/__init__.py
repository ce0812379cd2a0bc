"""What both halves of a method need: its shared options, its exchanges and its equations. Internal."""
