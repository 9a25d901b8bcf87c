"""Downloads an ONNX model from Hugging Face, with its external data, and prints where it is.

./dev exec python -m models.fetch Xenova/all-MiniLM-L6-v2
./dev exec python -m models.fetch Xenova/all-MiniLM-L6-v2 onnx/model_fp16.onnx
"""

from __future__ import annotations

import argparse
import posixpath
import sys
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

MINILM = "Xenova/all-MiniLM-L6-v2"
USUAL_FILE = "onnx/model.onnx"


def fetch_file(repository: str, name: str) -> Path:
    return Path(hf_hub_download(repository, name))


def fetch_model(repository: str, name: str = USUAL_FILE) -> Path:
    path = fetch_file(repository, name)
    weights = onnx.load(path, load_external_data=False).graph.initializer
    locations = {
        entry.value for weight in weights for entry in weight.external_data if entry.key == "location"
    }
    for location in sorted(locations):
        fetch_file(repository, posixpath.join(posixpath.dirname(name), location))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repository", help=f"such as {MINILM}")
    parser.add_argument("file", nargs="?", default=USUAL_FILE, help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        print(fetch_model(arguments.repository, arguments.file))
    except (EntryNotFoundError, HfHubHTTPError) as error:
        sys.exit(f"cannot fetch {arguments.file} from {arguments.repository}: {error}")


if __name__ == "__main__":
    main()
