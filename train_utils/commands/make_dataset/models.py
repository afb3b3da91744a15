"""Loading the command's models."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ...console import say
from ...errors import TrainingError, is_out_of_memory, summary
from ...models.locate import Repository
from ...precision import devices
from ...precision.unused_gpu import check_gpu_is_used
from .options import Options


def choose_device(opts: Options) -> torch.device:
    check_gpu_is_used(opts.device)
    device = devices.resolve_device(opts.device)
    devices.release_memory(device)  # Of the model before this one.
    return device


def repository_of(name: str, flag: str, opts: Options) -> Repository:
    return Repository(name, flag, cache_dir=opts.cache_dir, token=opts.hub_token)


@contextmanager
def loading(repository: Repository, device: torch.device) -> Iterator[dict[str, Any]]:
    """Yield the arguments for `from_pretrained`, and turn a failure to load into a message."""
    say(f"Loading {repository.name} on {devices.describe(device)}")
    repository.configs()  # Its errors tell a wrong name from a gated model or a lost connection.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield {
            "pretrained_model_name_or_path": repository.local_path or repository.name,
            "cache_dir": repository.cache_folder,
            "token": repository.token,
            "trust_remote_code": False,
        }
    except Exception as error:  # The loaders' errors share no base class.
        if isinstance(error, TrainingError) or is_out_of_memory(error):
            raise
        raise TrainingError(f"{repository.flag} {repository.name} cannot be loaded ({summary(error)})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_whole(kind: Any, source: dict[str, Any], **arguments: Any) -> Any:
    """Load a model, and refuse one whose files are for another: transformers would fill it with random weights."""
    model, report = kind.from_pretrained(**source, **arguments, output_loading_info=True)
    if missing := report["missing_keys"]:
        raise ValueError(f"its files lack {len(missing)} of the weights of a {type(model).__name__}")
    return model.eval()
