"""What is measured, a module for each section. Its docstring gives the method, for `--help`.

A section has `prepare(bench)`, which makes what later runs can reuse, and `measure(bench)`, which
returns a `Result`. Its `CONTENDERS` decide which peers are installed, and it may set fewer
`REPEATS` than the usual five. A function that takes `library` runs in a contender's process.
"""

USUAL = [
    *("packed", "concat", "pad", "plain", "binary", "images", "loader"),
    *("access", "resume", "steering", "planning", "memory", "shuffle", "batching", "many_sources"),
    "selective",
]
ALL = [*USUAL, "s3", "vectors", "convert", "token_files"]
