"""Resuming a run or a federation that an earlier release began.

An upgrade changes the built-in recipes and the shipped model, and so what a command asks for.
"""

from pydantic import BaseModel

from pandfog.inference.bundle import load_bundle
from pandfog_model.recipe import differs_only_in_defaults


def as_before[M: BaseModel](wanted: M, stored: M) -> M:
    """Return what a command asked for in the release that wrote `stored`: a `Run` or a `Plan`."""
    ours, theirs = dict(wanted), dict(stored)
    changed = [key for key in ("started_from", "teacher") if ours.get(key) == load_bundle().sha256]
    changed += [key for key in ("format_version", "licence") if key in ours]
    if differs_only_in_defaults(ours["recipe"], theirs["recipe"]):
        changed.append("recipe")
    return wanted.model_copy(update={key: theirs[key] for key in changed})
