"""One call of `convert`: its units, the processes that share them, and its commit."""
