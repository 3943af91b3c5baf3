"""The methods. Each lives in the module named after it, and is imported when it is asked for."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any, TypeVar

from cbm_core.errors import UserError, suggest
from cbm_core.schema import Record

if TYPE_CHECKING:
    from cbm_core.models.method import Method

ConfigT = TypeVar("ConfigT", bound="MethodConfig")


class MethodConfig(Record):
    name: str

    def as_config(self, kind: type[ConfigT], name: str) -> ConfigT:
        """The keys that another method shares with this one."""
        return kind.model_validate({**self.model_dump(include=set(kind.model_fields)), "name": name})


def method_names() -> list[str]:
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if not module.ispkg)


def method_type(name: str) -> "type[Method[Any]]":
    if name not in method_names():
        raise UserError(f"Unknown method {name!r}. {suggest(name, method_names())}")
    found: type[Method[Any]] = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").METHOD
    return found
