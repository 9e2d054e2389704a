"""A file of results, one a line, so that a race can be stopped and run again."""

import json

from foredraft.contracts.errors import BenchError

VERSION = 4


class Results:
    def __init__(self, path):
        self._path = path
        lines = path.read_text("utf-8").splitlines() if path.exists() else []
        self.all = [json.loads(line) for line in lines]
        if any(result["version"] != VERSION for result in self.all):
            raise BenchError(f"{path} is from another version of this benchmark.")

    def has(self, key):
        return any(key.items() <= result.items() for result in self.all)

    def add(self, result):
        self.all.append({"version": VERSION} | result)
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(self.all[-1]), file=file)
        print(json.dumps(result), flush=True)
