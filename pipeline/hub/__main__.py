"""`python -m onecard.pipeline.hub`: reads a request on stdin, replies on stdout, and ends if its stdin closes."""

import os
import sys
import threading

from pydantic import TypeAdapter

from onecard.pipeline.checks import Refusal
from onecard.pipeline.errors import JobError
from onecard.pipeline.hub.datasets import fetch_files, list_dataset
from onecard.pipeline.hub.messages import (
    FetchFiles,
    FetchWeights,
    FindSplit,
    JoinFiles,
    ListDataset,
    PinModel,
    Request,
    Response,
)
from onecard.pipeline.hub.pinning import pin
from onecard.pipeline.hub.weights import fetch_weights


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _say(reply: Response) -> None:
    print(reply.model_dump_json(), flush=True)


def _serve(request: Request) -> Response:
    match request:
        case PinModel():
            return pin(request)
        case FetchWeights():
            return fetch_weights(request.snapshot, _say)
        case ListDataset():
            return list_dataset(request)
        case FetchFiles():
            return fetch_files(request)
        # Their parsers are slow to import, and stay out of any process that has the token.
        case FindSplit():
            from onecard.pipeline.hub.splits import find_split

            return find_split(request)
        case JoinFiles():
            from onecard.pipeline.hub.joining import join_files

            return join_files(request)


if __name__ == "__main__":
    asked: Request = TypeAdapter(Request).validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        _say(_serve(asked))
    except JobError as error:
        _say(Refusal(message=str(error)))
    os._exit(0)  # A look-up that was given up on may still hold a thread.
