"""One module for each kind of input, tokenising, and `convert`, which runs them."""
