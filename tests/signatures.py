"""The public signatures as plain values, and what a later release may change in them."""

import inspect
import json
import re

VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def _without_modules(text):
    """A class that is a default may move to another module."""
    return re.sub(r"fastai_memsafe\.(\w+\.)+", "", text)


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _without_modules(repr(p.default))] for p in parameters
    ]


def signatures_of(package):
    """Each public function, constructor, method and property that the package itself defines."""
    found = {}
    for name in package.__all__:
        thing = getattr(package, name)
        if not inspect.isclass(thing):
            found[name] = parameters_of(thing)
            continue
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("fastai_memsafe")]
        for member in sorted({member for kind in ours for member in vars(kind)}):
            if member == "__init__" or not member.startswith("_"):
                value = getattr(thing, member)
                found[f"{name}.{member}"] = parameters_of(value) if inspect.isroutine(value) else []
    return found


def breaks(package, record):
    """The released names that are gone, or that no longer take the calls they took."""
    released = json.loads(_without_modules(record.read_text()))
    return [name for name, old in released.items() if not _still_takes(package, name, old)]


def _still_takes(package, name, old):
    thing = package
    for part in name.split("."):
        if not hasattr(thing, part):
            return False
        thing = getattr(thing, part)
    new = parameters_of(thing) if inspect.isroutine(thing) else []
    old_named, new_named = ([p for p in parameters if p[1] not in VARIADIC] for parameters in (old, new))
    pairs = list(zip(old_named, new_named, strict=False))
    # A required argument may become optional. Any other default stays as it was.
    keeps_named = len(pairs) == len(old_named) and all(a[:2] == b[:2] and a[2] in (None, b[2]) for a, b in pairs)
    adds_only_optional = all(default is not None for _, _, default in new_named[len(old_named) :])
    keeps_variadic = {p[1] for p in old if p[1] in VARIADIC} <= {p[1] for p in new}
    return keeps_named and adds_only_optional and keeps_variadic
