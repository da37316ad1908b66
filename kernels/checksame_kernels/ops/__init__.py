"""The public calls: attention, append, RoPE and merge."""
