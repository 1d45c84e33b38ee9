"""`stepforge bench`: step time, compile time and memory, side by side with the peers that are installed."""
