"""What runs when. No torch, no sockets, no clock of its own."""
