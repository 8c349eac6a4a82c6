"""Trains GPT-2 or Llama on text or shards; see --help. The code is in the folder `trainer`."""

import sys

from trainer.main import main

if __name__ == "__main__":
    sys.exit(main())
