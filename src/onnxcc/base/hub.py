"""Models on the Hugging Face hub, named as hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE."""

from pathlib import Path, PurePosixPath

from onnxcc.base import wire
from onnxcc.base.errors import UsageError, printable, quote
from onnxcc.extras import require_extra

SCHEME = "hf://"


def fetch(address: str) -> Path:
    """Download a model and its external data into the hub client's cache, and give its path."""
    try:
        uri = require_extra("huggingface_hub", "hub").parse_hf_uri(address)
    except ValueError:
        uri = None
    if not (uri and uri.type == "model" and uri.path_in_repo and _stays_inside(uri.path_in_repo)):
        raise UsageError(f"{quote(address)} names no model's file. Write hf://OWNER/REPO/FILE.")
    repository, revision, name = uri.id, uri.revision, PurePosixPath(uri.path_in_repo)
    path = _download(repository, revision, name)
    # The snapshot's folder is named for its commit, and the weights must be of the same one.
    commit = path.parents[len(name.parts) - 1].name
    for location in filter(_stays_inside, wire.external_locations(wire.mapped(path))):
        _download(repository, commit, name.parent / location)
    return path


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _download(repository: str, revision: str | None, name: PurePosixPath) -> Path:
    client = require_extra("huggingface_hub", "hub")
    errors = require_extra("huggingface_hub.errors", "hub")
    try:
        return Path(client.hf_hub_download(repository, str(name), revision=revision))
    except Exception as error:  # The client lets its HTTP library's own errors through.
        causes = {
            errors.LocalEntryNotFoundError: "it is not in the local cache, and the hub did not "
            "serve it or offline mode is on. Check the name, the connection and HF_HUB_OFFLINE.",
            errors.GatedRepoError: "the repository is gated. Accept its terms and set HF_TOKEN.",
            errors.RepositoryNotFoundError: "the repository does not exist or is private. "
            "Check its name, or set HF_TOKEN.",
            errors.RevisionNotFoundError: "the repository has no such revision. Check its name.",
            errors.EntryNotFoundError: "the repository has no such file. Check its name; "
            "models are often in the folder onnx/.",
        }
        cause = next(
            (text for kind, text in causes.items() if isinstance(error, kind)),
            printable(str(error).strip().partition("\n")[0] or type(error).__name__),
        )
        raise UsageError(
            f"cannot fetch {quote(f'{SCHEME}{repository}/{name}')}: {cause}"
        ) from error
