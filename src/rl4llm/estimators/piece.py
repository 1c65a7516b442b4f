"""What all pieces of an estimator share: they declare their structure, and the engine asks them for it."""

import pkgutil
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any


class Piece:
    """A `structure` states facts about the mathematics that let the engine take a faster route.

    Each kind of piece has a base class whose `structure` promises nothing, which gives the general route.
    A promise is about one class's own formulas. So a subclass that overrides a method goes back to promising
    nothing, until it states a `structure` of its own.
    """

    structure: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(own := vars(cls).get("structure"), property) and own.fget is not None:
            # Pieces are immutable, and the engine asks hundreds of times.
            cls.structure = cached_property(own.fget)
            cls.structure.__set_name__(cls, "structure")
        stating = [each for each in cls.__mro__ if "structure" in vars(each)]
        below = cls.__mro__[: cls.__mro__.index(stating[0])]
        if any(_overrides_a_method(each, stating[0]) for each in below):
            cls.structure = vars(stating[-1])["structure"]

    def __getstate__(self) -> dict[str, Any]:
        """A `structure` may hold lambdas, which cannot be pickled. It is worked out again."""
        return {name: value for name, value in vars(self).items() if name != "structure"}


def _overrides_a_method(child: type, parent: type) -> bool:
    return any(
        hasattr(parent, name) and (name == "__call__" or not name.startswith("__"))
        for name, value in vars(child).items()
        if callable(value) or hasattr(value, "__get__")
    )


def modules_of(package: str, first: tuple[str, ...]) -> list[ModuleType]:
    """A package's modules: those in `first`, then the others by name."""
    found = sorted(each.name for each in pkgutil.iter_modules(import_module(package).__path__))
    return [import_module(f"{package}.{name}") for name in dict.fromkeys([*first, *found])]


def collected(package: str, table: str, first: tuple[str, ...]) -> dict[str, Any]:
    """The dictionaries named `table` in a package's modules, as one."""
    return {
        name: x for module in modules_of(package, first) for name, x in getattr(module, table, {}).items()
    }
