"""The suite's sections. Each gives its method, and has `prepare(bench)` and `measure(bench)`."""

NAMES = (
    *("packed", "concat", "plain", "binary", "loader"),
    *("access", "resume", "planning", "memory", "shuffle"),
)
