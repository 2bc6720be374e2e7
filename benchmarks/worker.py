"""A contender's process. It answers the harness's requests, one line of JSON each way."""

import importlib
import json
import os
import sys
from importlib.metadata import version


class Requests:
    def __init__(self, module: str) -> None:
        self._library = importlib.import_module(f"benchmarks.contenders.{module}")

    def versions(self, packages: list[str]) -> dict[str, str]:
        return {package: version(package) for package in packages}


def serve(kind: type[Requests]) -> None:
    # Libraries print, so the replies keep the pipe to themselves.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        requests = kind(sys.argv[1])
        for line in sys.stdin:
            name, arguments = json.loads(line)
            print(json.dumps(getattr(requests, name)(**arguments)), file=replies, flush=True)
