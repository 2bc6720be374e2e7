"""Working inside other libraries' trainers and loaders, which know nothing of shardfmt."""
