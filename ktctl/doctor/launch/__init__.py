"""Reading other people's launch commands, without running them."""
