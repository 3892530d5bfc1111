"""Worker processes: starting, supervising and ending them, and the lines to them."""
