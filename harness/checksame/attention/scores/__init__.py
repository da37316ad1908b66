"""Score mods: each changes the scores before the softmax, and bounds its own rounding error."""
