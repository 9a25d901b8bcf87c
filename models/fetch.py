"""Downloads an ONNX model from Hugging Face, with its external data, and prints where it is.

./dev exec python -m models.fetch Xenova/all-MiniLM-L6-v2
./dev exec python -m models.fetch Xenova/all-MiniLM-L6-v2 onnx/model_fp16.onnx
"""

from __future__ import annotations

import argparse
import posixpath
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

MINILM = "Xenova/all-MiniLM-L6-v2"
USUAL_FILE = "onnx/model.onnx"


def fetch_file(repository: str, name: str) -> Path:
    return Path(hf_hub_download(repository, name))


def external_locations(message: Message) -> Iterator[str]:
    """Of every tensor in a model or a part of one, wherever ONNX allows a tensor."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from external_locations(part)


def fetch_model(repository: str, name: str = USUAL_FILE) -> Path:
    path = fetch_file(repository, name)
    model = onnx.load(path, load_external_data=False)
    locations = sorted({posixpath.normpath(location) for location in external_locations(model)})
    for location in locations:
        if location.split("/")[0] in ("", ".", ".."):
            raise ValueError(f"its data, {location!r}, lies outside the model's folder")
    for location in locations:
        fetch_file(repository, posixpath.join(posixpath.dirname(name), location))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repository", help=f"such as {MINILM}")
    parser.add_argument("file", nargs="?", default=USUAL_FILE, help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        print(fetch_model(arguments.repository, arguments.file))
    except (EntryNotFoundError, HfHubHTTPError, DecodeError, ValueError) as error:
        sys.exit(f"cannot fetch {arguments.file} from {arguments.repository}: {error}")


if __name__ == "__main__":
    main()
