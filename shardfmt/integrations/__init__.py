"""What particular trainers and loaders need. The packages below know none of them."""
