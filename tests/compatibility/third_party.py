"""A program written against the last release. It must go on running without an edit.

python third_party.py MODEL
"""

import os
import sys
from pathlib import Path


class Spelling:
    """A logits processor that makes the model spell out a word, a byte at a time."""

    def __init__(self, context):
        assert context.prompt and isinstance(context.seed, int)
        self._left = [context.vocabulary.encode(letter)[0] for letter in context.options["word"]]

    def process(self, logits):
        logits[self._left[0]] += 1000

    def commit(self, token):
        self._left.remove(token)


if __name__ == "__main__":
    from foredraft.api.server import run_server
    from foredraft.api.settings import ServerSettings
    from foredraft.catalog.catalog import Catalog

    catalog = Catalog(Path(os.environ["FOREDRAFT_HOME"]), recipe_folders=())
    run_server([sys.argv[1]], ServerSettings.read(port=0), catalog)
