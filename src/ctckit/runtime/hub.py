"""Fetches single files of a model from the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any

from ctckit.runtime.extras import needs_extra


def is_hub_name(model: str) -> bool:
    """Says whether it has the form `owner/name` and is no path here."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not Path(model).parent.exists()


def fetch(name: str, required: str, others: str, **options: Any) -> Path | None:
    """Returns a folder with the file `required` and those that match `others`, or None if the model lacks that file.

    `options` go to `huggingface_hub`.
    """
    with needs_extra("speech", "A model from the Hugging Face Hub"):
        from huggingface_hub import errors, hf_hub_download, snapshot_download
    options.pop("allow_patterns", None)
    try:
        hf_hub_download(name, required, **options)
        return Path(snapshot_download(name, allow_patterns=[required, others], **options))
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # the download client raises a dozen kinds
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is no folder, and cannot be fetched: {cause}") from None
