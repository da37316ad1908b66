"""The kernel families: which problems each serves, its tiles and costs, and how it is launched."""
